//! Real processes on one directory: racing each other, and killed at any moment.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::Sandbox;

/// `count` records that each add 1 to one of seven sums.
fn ones(count: usize) -> String {
    (0..count).fold(String::new(), |mut lines, n| {
        let value = json!({"data": n % 7, "timestamp": 0, "multiplicity": 1});
        writeln!(lines, "{}", json!({"key": format!("k{}", n % 7), "value": value})).unwrap();
        lines
    })
}

fn create(sandbox: &Sandbox, partitions: &str) {
    let schema = "data JSON, timestamp BIGINT, multiplicity BIGINT";
    let policy = ["--policy", "multiplicity", "--unchecked", "--schema", schema];
    sandbox.run(&[&["topic", "create", "t", "--partitions", partitions], &policy[..]].concat());
}

/// The sum of all multiplicities in each partition, by a plain reading of the log.
fn totals(sandbox: &Sandbox) -> BTreeMap<i64, i64> {
    let mut totals = BTreeMap::new();
    for line in sandbox.run(&["fetch", "t"]).lines() {
        let record: Value = serde_json::from_str(line).unwrap();
        let value: Value = serde_json::from_str(record["value"].as_str().unwrap()).unwrap();
        *totals.entry(record["partition"].as_i64().unwrap()).or_default() +=
            value["multiplicity"].as_i64().unwrap();
    }
    totals
}

/// Kills the command after `delay`, and says whether it had succeeded by then.
fn kill_after(sandbox: &Sandbox, args: &[&str], delay: Duration) -> bool {
    let mut child =
        sandbox.command(args).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    std::thread::sleep(delay);
    child.kill().unwrap();
    let status = child.wait().unwrap();
    assert!(status.success() || status.code().is_none(), "{args:?}: {status}");
    status.success()
}

#[test]
fn eight_appenders_and_two_compactors_lose_nothing_and_count_nothing_twice() {
    const APPENDS: usize = 6;
    const RECORDS: usize = 21;
    let sandbox = Sandbox::new();
    create(&sandbox, "1");
    let appending = AtomicBool::new(true);
    let append = || {
        let result = sandbox.feed(&["append", "t", "--json"], ones(RECORDS));
        let range = &serde_json::from_str::<Value>(&result).unwrap()["partitions"][0];
        range["first_offset"].as_i64().unwrap()..=range["last_offset"].as_i64().unwrap()
    };
    let compact = || {
        while appending.load(Ordering::Relaxed) {
            let output = sandbox.output(&["compact", "t"], "");
            let stderr = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success() || stderr.contains("try again"), "{stderr}");
        }
    };
    let appended = std::thread::scope(|scope| {
        scope.spawn(compact);
        scope.spawn(compact);
        let appenders = [(); 8].map(|()| scope.spawn(|| [(); APPENDS].map(|()| append())));
        let appended = appenders.map(|appender| appender.join());
        appending.store(false, Ordering::Relaxed);
        appended
    });

    let mut offsets: Vec<_> = appended.into_iter().flat_map(Result::unwrap).flatten().collect();
    offsets.sort_unstable();
    let total = (8 * APPENDS * RECORDS) as i64;
    assert_eq!(offsets, (0..total).collect::<Vec<_>>(), "each offset is given once");
    assert_eq!(totals(&sandbox), [(0, total)].into());
    assert_eq!(sandbox.json(&["compact", "t"])["records_after"], 7);
    assert_eq!(totals(&sandbox), [(0, total)].into());
    assert_eq!(sandbox.json(&["verify"])["ok"], true);
}

#[test]
fn a_killed_command_leaves_each_partition_old_or_new() {
    let sandbox = Sandbox::new();
    create(&sandbox, "4");
    std::fs::write(sandbox.path().join("ones.json"), ones(140)).unwrap();
    sandbox.run(&["append", "t", "ones.json"]);
    let once = totals(&sandbox);
    let mut expected = once.clone();
    // Ever later, until the command outruns the signal: the sweep fits any machine.
    let delays = || (0..).map(|step| Duration::from_secs_f64(0.004 * 1.2f64.powi(step)));

    for (round, delay) in delays().enumerate() {
        let args = ["append", "t", "ones.json", "--id", &format!("round-{round}")];
        let finished = kill_after(&sandbox, &args, delay);
        for (partition, total) in totals(&sandbox) {
            let added = total - expected[&partition];
            assert!(added == once[&partition] || added == 0 && !finished, "{added} were added");
        }
        sandbox.run(&args);
        expected.iter_mut().for_each(|(partition, total)| *total += once[partition]);
        assert_eq!(totals(&sandbox), expected);
        if finished {
            break;
        }
    }
    for delay in delays() {
        let finished = kill_after(&sandbox, &["compact", "t"], delay);
        assert_eq!(totals(&sandbox), expected);
        if finished {
            break;
        }
    }
    assert_eq!(sandbox.run(&["fetch", "t"]).lines().count(), 7);
    assert_eq!(sandbox.json(&["verify"])["ok"], true);
}

#[test]
fn appends_that_race_to_create_a_topic_all_land_in_it() {
    let sandbox = Sandbox::new();
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| sandbox.feed(&["append", "t"], ones(5)));
        }
    });
    assert_eq!(totals(&sandbox), [(0, 30)].into());
}
