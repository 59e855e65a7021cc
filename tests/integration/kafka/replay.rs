//! A replay gives Kafka the records that the store has, and says when Kafka refuses them.

use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use serde_json::{Value, json};

use super::broker::{Broker, refused, stored};
use crate::support::Sandbox;

fn compacted() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.run(&["topic", "create", "t", "--partitions", "3", "--policy", "compact"]);
    let headers = json!([{"key": "h", "value": "1"}, {"key": "h", "value": null}]);
    let record = |n: u32| {
        let value = [json!(null), json!(""), json!(format!("v{n}"))][n as usize % 3].clone();
        let key = [json!(null), json!(""), json!(format!("k{}", n % 40))][(n as usize % 9).min(2)]
            .clone();
        format!("{}\n", json!({"key": key, "value": value, "timestamp": n, "headers": headers}))
    };
    sandbox.feed(&["append", "t"], (1..200).map(record).collect::<String>());
    sandbox.run(&["compact", "t"]);
    sandbox
}

#[test]
fn kcat_reads_back_all_but_the_offsets() {
    let Some(broker) = Broker::start(3) else { return };
    let sandbox = compacted();
    let report = sandbox.json(&broker.command(&[
        "replay",
        "t",
        "--to",
        "t",
        "-X",
        "queue.buffering.max.messages=10",
    ]));
    let without_offsets = |mut records: Vec<Value>| {
        records.iter_mut().for_each(|record| record[1] = Value::Null);
        records
    };
    let expected = without_offsets(stored(&sandbox));
    assert_eq!(report["records"], expected.len());
    assert_eq!(without_offsets(broker.records("t")), expected);
}

#[test]
fn too_few_partitions_and_refused_records_fail() {
    let Some(broker) = Broker::start(2) else { return };
    let (sandbox, replay) = (compacted(), broker.command(&["replay", "t", "--to", "t"]));
    assert!(refused(&sandbox, &replay).contains("must have 3 partitions, and has only 2"));
    assert!(broker.records("t").is_empty());

    broker.create_anew(3);
    let invalid = RDKafkaRespErr::RD_KAFKA_RESP_ERR_INVALID_RECORD;
    broker.cluster().request_errors(RDKafkaApiKey::Produce, &[invalid]);
    let stderr = refused(&sandbox, &replay);
    assert!(stderr.contains("refuses records without a key"), "{stderr}");
}
