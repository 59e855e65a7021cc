//! Where few records survive, a pass takes their keys from its groups and not from the segments.
//! Each must still end up with its own.

use std::collections::BTreeMap;

use fastrand::Rng;
use lithify::{Policy, Store};
use serde_json::{Value, json};

use super::{Record, append, compact, create, select, store};

/// Which of a record's key and `n` it is grouped by, or `None` if it stays whatever follows.
type Group = fn(Option<&str>, i64) -> Option<(Option<String>, i64)>;

/// Whether a later statement leaves a survivor with this `n`.
type Stays = fn(i64) -> bool;

/// Few keys, most of which are long and hardly compress. Some differ only in their case.
fn records() -> Vec<Record> {
    let mut random = Rng::with_seed(3);
    let mut keys = vec![None, Some(String::new())];
    for length in (1..20).chain([300; 600]) {
        let key: String = std::iter::repeat_with(|| random.lowercase()).take(length).collect();
        keys.extend([Some(key.to_uppercase()), Some(key)]);
    }
    // Rare keys leave survivors all over the log.
    let record = |_| {
        let among = random.usize(1..=keys.len());
        (keys[random.usize(..among)].clone(), Some(json!({"n": random.i64(0..4)})))
    };
    (0..12_000).map(record).collect()
}

/// Checks what a pass leaves, and says how many times over it read the segments.
async fn readings(store: Store, policy: Policy, group: Group, stays: Stays) -> f64 {
    let records = records();
    let n = |offset: usize| records[offset].1.as_ref().unwrap()["n"].as_i64().unwrap();
    let groups =
        records.iter().enumerate().map(|(at, (key, _))| (group(key.as_deref(), n(at)), at));
    let last: BTreeMap<_, _> = groups.clone().collect();
    let expected: Vec<Value> = groups
        .filter(|(group, at)| (group.is_none() || last[group] == *at) && stays(n(*at)))
        .map(|(_, at)| json!({"at": at, "key": records[at].0, "n": n(at)}))
        .collect();

    let settings = [("segment.bytes", "1MiB")];
    let topic = create(&store.with_threads(3), policy, Some("n BIGINT"), &settings).await;
    append(&topic, &records).await;
    let report = compact(&topic).await;
    let left = select(&topic, "offset AS at, key::TEXT AS key, body->n AS n", "t").await;
    assert!(left == expected, "{} records for {}", left.len(), expected.len());
    assert!(topic.store().verify(None).await.unwrap().ok);
    report.bytes_read as f64 / report.bytes_before as f64
}

fn latest_by(columns: &str, more: &str) -> Policy {
    let rank = format!("row_number() OVER (PARTITION BY {columns} ORDER BY offset DESC)");
    Policy::from_sql("test", &format!("SELECT * FROM messages QUALIFY {rank} = 1; {more}"))
}

const BY_KEY: Group = |key, _| Some((key.map(Into::into), 0));

#[tokio::test(flavor = "multi_thread")]
async fn keys_that_were_grouped_by_are_read_once() {
    let cases: [(Policy, Group, Stays); 4] = [
        (Policy::load("compact").unwrap(), |key, _| Some((Some(key?.into()), 0)), |_| true),
        (latest_by("key", ""), BY_KEY, |_| true),
        (latest_by("body->n % 2, key", ""), |key, n| Some((key.map(Into::into), n % 2)), |_| true),
        (latest_by("key", "DELETE FROM messages WHERE body->n = 0"), BY_KEY, |n| n != 0),
    ];
    for (index, (policy, group, stays)) in cases.into_iter().enumerate() {
        let readings = readings(store().with_memory(1 << 30), policy, group, stays).await;
        // The built-in policy reads them once more, for the records that have none.
        assert!(readings < if index == 0 { 2.3 } else { 1.3 }, "case {index}: {readings}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn keys_are_read_again_if_the_groups_have_others_or_memory_is_short() {
    let lower: Group = |key, _| Some((key.map(str::to_lowercase), 0));
    for (memory, columns, group) in [(1 << 30, "lower(key::TEXT)", lower), (8 << 20, "key", BY_KEY)]
    {
        let (store, policy) = (store().with_memory(memory), latest_by(columns, ""));
        let readings = readings(store, policy, group, |_| true).await;
        assert!(readings > 1.7, "{columns}: {readings}");
    }
}

/// More bytes of keys than one batch of groups holds.
#[tokio::test(flavor = "multi_thread")]
async fn very_long_keys_stay_whole() {
    let key = |key: usize| format!("{key}{}", "-".repeat(100_000));
    let records: Vec<Record> = (0..400).map(|at| (Some(key(at % 100)), Some(json!(at)))).collect();
    let topic = create(&store().with_memory(1 << 30), latest_by("key", ""), None, &[]).await;
    append(&topic, &records).await;
    compact(&topic).await;
    let expected = (300..400).map(|at| json!({"at": at, "key": key(at % 100)}));
    assert!(select(&topic, "offset AS at, key::TEXT AS key", "t").await.into_iter().eq(expected));
}
