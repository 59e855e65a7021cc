# Shorthand for the scripts about policies and SQL.

# topic NAME OPTION…: creates a topic quietly. The law check has scripts of its own.
topic() { lithify topic create "$@" --unchecked >/dev/null; }

# put TOPIC KEY=JSON…: appends records. An empty KEY is no key, and AT gives their timestamp.
put() {
    local topic=$1 record key
    for record in "${@:2}"; do
        key=${record%%=*}
        echo "{${AT:+\"timestamp\":\"$AT\",}${key:+\"key\":\"$key\",}\"value\":${record#*=}}"
    done | lithify append "$topic" --format records >/dev/null 2>&1
}

# pass TOPIC: compacts quietly.
pass() { lithify compact "$@" >/dev/null; }

# log TOPIC: each record's offset, key and value.
log() {
    lithify query "SELECT concat_ws(' ', offset, coalesce(CAST(key AS TEXT), '-'),
                          coalesce(CAST(value AS TEXT), 'tombstone')) AS line FROM \"$1\"" --format json |
        sed -e 's/^{"line":"//' -e 's/"}$//' -e 's/\\"/"/g'
}

# sql TOPIC QUERY: a query's rows as JSON.
sql() { lithify query --topic "$1" --format json "$2"; }

# state TOPIC: the state, without the columns that every state has.
state() { sql "$1" "SELECT * EXCLUDE (partition, offset, timestamp) FROM state"; }
