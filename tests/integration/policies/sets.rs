//! The example of a WebAssembly fold, against sets in a map.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lithify::arrow::array::{ArrayRef, RecordBatch, StringArray};
use lithify::{ErrorKind, Policy};
use serde_json::json;

use super::{compact, create, select, store};
use crate::support::{Sandbox, root, skip};

async fn agrees_with_sets(policy: Policy) {
    let topic = create(&store(), policy, None, &[("segment.bytes", "2KiB")]).await;
    let mut random = fastrand::Rng::with_seed(7);
    let mut sets = BTreeMap::<String, BTreeSet<String>>::new();
    let joined = |set: &BTreeSet<String>| Vec::from_iter(set.iter().cloned()).join(",");
    for step in 0..8 {
        let (mut keys, mut values) = (Vec::new(), Vec::new());
        for _ in 0..random.usize(1..200) {
            let key = random.u8(..20).to_string();
            let set = (0..random.usize(..5)).map(|_| random.u16(..300).to_string()).collect();
            let set: Option<BTreeSet<_>> = (random.u8(..15) > 0).then_some(set);
            values.push(set.as_ref().map(joined));
            match set {
                Some(set) => sets.entry(key.clone()).or_default().extend(set),
                None => drop(sets.remove(&key)),
            }
            keys.push(Some(key));
        }
        let column = |texts| Arc::new(StringArray::from(texts)) as ArrayRef;
        let batch = RecordBatch::try_from_iter([("key", column(keys)), ("value", column(values))]);
        topic.append(batch.unwrap(), Default::default()).await.unwrap();
        if step % 3 > 0 {
            assert!(compact(&topic).await.records_after <= 20);
        }
        let expected = sets.iter().map(|(key, set)| json!({"k": key, "v": joined(set)}));
        let actual = select(&topic, "key AS k, value AS v", "state.t ORDER BY key").await;
        assert_eq!(actual, expected.collect::<Vec<_>>(), "step {step}");
    }
}

#[tokio::test]
async fn the_module_that_is_shipped() {
    let file = root().join("examples/sets/sets.sql");
    agrees_with_sets(Policy::load(file.to_str().unwrap()).unwrap()).await;
}

#[tokio::test]
async fn the_module_that_its_source_builds() {
    let sandbox = Sandbox::new();
    if sandbox.program("wasm-ld").arg("--version").output().is_err() {
        return skip("it needs clang and lld");
    }
    let read = |name| std::fs::read_to_string(root().join("examples/sets").join(name)).unwrap();
    let source = read("sets.c");
    std::fs::write(sandbox.path().join("sets.c"), &source).unwrap();
    let command = source.lines().find_map(|line| line.strip_prefix("//   ")).unwrap();
    assert!(sandbox.program("sh").args(["-c", command]).status().unwrap().success());

    let module = std::fs::read(sandbox.path().join("sets.wasm")).unwrap();
    let policy = Policy::from_sql("sets", &read("sets.sql"));
    let unnamed = policy.clone().with_module("other.wasm", &module);
    assert_eq!(unnamed.unwrap_err().kind(), ErrorKind::Invalid);
    agrees_with_sets(policy.with_module("sets.wasm", &module).unwrap()).await;
}
