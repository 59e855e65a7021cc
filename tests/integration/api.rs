//! The library as an embedder sees it.

use std::collections::BTreeMap;
use std::sync::Arc;

use lithify::arrow::array::{
    ArrayRef, AsArray, BinaryArray, Int64Array, LargeStringArray, RecordBatch, StringArray,
    TimestampMicrosecondArray,
};
use lithify::arrow::datatypes::{Int64Type, TimestampMillisecondType};
use lithify::object_store::memory::InMemory;
use lithify::{
    AppendOptions, ErrorKind, FetchOptions, OffsetMode, Start, Store, Topic, TopicOptions,
};

async fn create(store: &Store, name: &str, partitions: i32) -> Topic {
    let mut options = TopicOptions::default();
    options.partitions = Some(partitions);
    store.create_topic(name, options).await.unwrap().0
}

async fn topic(partitions: i32) -> Topic {
    create(&Store::new(Arc::new(InMemory::new())), "t", partitions).await
}

fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    RecordBatch::try_from_iter(columns).unwrap()
}

fn texts<T: AsRef<str>>(values: impl IntoIterator<Item = T>) -> ArrayRef {
    Arc::new(values.into_iter().map(Some).collect::<StringArray>())
}

fn integers(values: impl IntoIterator<Item = i64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(values))
}

async fn latest(topic: &Topic) -> Vec<i64> {
    topic.offsets(None).await.unwrap().iter().map(|offsets| offsets.latest).collect()
}

#[tokio::test]
async fn keys_go_where_kafkas_java_client_puts_them() {
    let topic = topic(7).await;
    let records = batch([("key", texts(["21", "foobar", "abc"])), ("value", texts(["", "", ""]))]);
    topic.append(records, AppendOptions::default()).await.unwrap();
    let mut expected = vec![0; 7];
    for hash in [-973_932_308, -790_332_482, 479_470_107] {
        expected[(hash & i32::MAX) as usize % 7] += 1;
    }
    assert_eq!(latest(&topic).await, expected);
}

#[tokio::test]
async fn what_is_fetched_can_be_appended_elsewhere_unchanged() {
    let source = topic(1).await;
    let records = batch([
        ("offset", integers([3, 4, 9])),
        ("timestamp", Arc::new(TimestampMicrosecondArray::from(vec![-1, 0, 1999]))),
        ("key", Arc::new(LargeStringArray::from(vec![Some(""), None, Some("k")]))),
        ("value", Arc::new(BinaryArray::from(vec![Some(&b"\xff"[..]), Some(b""), None]))),
    ]);
    let mut options = AppendOptions::default();
    options.offsets = OffsetMode::Keep;
    source.append(records, options.clone()).await.unwrap();
    let (_, fetched) = source.fetch(FetchOptions::default()).await.unwrap().batches.remove(0);
    assert_eq!(
        fetched["timestamp"].as_primitive::<TimestampMillisecondType>().values(),
        &[-1, 0, 1]
    );
    let values: Vec<_> = fetched["value"].as_binary_view().iter().collect();
    assert_eq!(values, [Some(&b"\xff"[..]), Some(b""), None]);

    let copy = create(source.store(), "copy", 1).await;
    copy.append(fetched.clone(), options).await.unwrap();
    let (_, copied) = copy.fetch(FetchOptions::default()).await.unwrap().batches.remove(0);
    assert_eq!(copied.columns()[..5], fetched.columns()[..5]);
    assert_eq!(latest(&copy).await, [10]);
}

#[tokio::test]
async fn one_bad_batch_appends_nothing() {
    let topic = topic(2).await;
    let value = || ("value", texts(["a", "b"]));
    for (bad, words) in [
        (batch([("key", texts(["a"]))]), "need a column \"value\""),
        (batch([("value", integers([1]))]), "must be binary or text"),
        (batch([value(), ("Key", texts(["a", "b"]))]), "no column \"Key\""),
        (batch([value(), ("headers", texts(["a", "b"]))]), "a list of structs"),
        (batch([value(), ("partition", integers([1, 2]))]), "record 4: topic t has no partition 2"),
        (batch([value(), ("timestamp", integers([i64::MIN, 0]))]), "record 3: timestamp"),
        (batch([("value", texts(["x".repeat((64 << 20) + 1)]))]), "limit of 64 MiB"),
    ] {
        let mut appender = topic.appender(AppendOptions::default());
        appender.write(batch([value()])).await.unwrap();
        let error = appender.write(bad).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(words), "{error}");
        assert!(appender.commit().await.is_err());
    }
    assert_eq!(latest(&topic).await, [0, 0]);
}

#[tokio::test]
async fn an_offset_that_is_taken_in_one_partition_stops_them_all() {
    let topic = topic(2).await;
    let records = |partitions: &[i64]| {
        let offsets = integers(partitions.iter().map(|_| 0));
        let values = texts(partitions.iter().map(|_| "v"));
        batch([
            ("partition", integers(partitions.to_vec())),
            ("offset", offsets),
            ("value", values),
        ])
    };
    let mut options = AppendOptions::default();
    options.offsets = OffsetMode::Keep;
    topic.append(records(&[1]), options.clone()).await.unwrap();
    assert!(topic.append(records(&[0, 1]), options.clone()).await.is_err());
    assert_eq!(latest(&topic).await, [0, 1]);

    options.offsets = OffsetMode::SkipExisting;
    let appended = topic.append(records(&[0, 1]), options).await.unwrap();
    assert_eq!((appended.records, appended.skipped), (1, 1));
}

/// Larger than the memory limit allows to hold, so that partitions stream and spill.
#[tokio::test]
async fn a_long_append_comes_back_in_order_through_byte_limited_fetches() {
    const LIMIT: u64 = 4 << 20;
    let store = Store::new(Arc::new(InMemory::new())).with_memory(1 << 20);
    let topic = create(&store, "t", 12).await;
    let partition_of = |n: i64| if n % 3 == 0 { 0 } else { n % 11 + 1 };
    let mut appender = topic.appender(AppendOptions::default());
    for rows in (0..12).map(|n| n * 1000..(n + 1) * 1000) {
        let records = batch([
            ("partition", integers(rows.clone().map(partition_of))),
            ("timestamp", integers(rows.clone())),
            ("value", texts(rows.map(|_| "x".repeat(4000)))),
        ]);
        appender.write(records).await.unwrap();
    }
    assert_eq!(latest(&topic).await, [0; 12]);
    assert_eq!(appender.commit().await.unwrap().records, 12_000);
    assert!(topic.files(None).await.unwrap().len() > 12);

    let mut read = BTreeMap::<i64, Vec<i64>>::new();
    let mut options = FetchOptions::default();
    options.max_bytes = Some(LIMIT);
    loop {
        let fetched = topic.fetch(options.clone()).await.unwrap();
        let rows: usize = fetched.batches.iter().map(|(_, batch)| batch.num_rows()).sum();
        assert!(rows as u64 * 4000 <= LIMIT);
        if rows == 0 {
            break;
        }
        for (partition, batch) in fetched.batches {
            let read = read.entry(partition.into()).or_default();
            assert_eq!(batch["offset"].as_primitive::<Int64Type>().value(0), read.len() as i64);
            read.extend(batch["timestamp"].as_primitive::<TimestampMillisecondType>().values());
        }
        options.start = Start::Position(fetched.position.to_string().parse().unwrap());
    }
    let mut expected = BTreeMap::<i64, Vec<i64>>::new();
    (0..12_000).for_each(|n| expected.entry(partition_of(n)).or_default().push(n));
    assert_eq!(read, expected);
}

#[tokio::test]
async fn a_record_larger_than_the_byte_limit_is_still_fetched() {
    let topic = topic(1).await;
    topic
        .append(batch([("value", texts(["long", "er"]))]), AppendOptions::default())
        .await
        .unwrap();
    let mut options = FetchOptions::default();
    options.max_bytes = Some(1);
    assert_eq!(topic.fetch(options).await.unwrap().position.offset(0), Some(1));
}

#[tokio::test]
async fn a_handle_on_a_deleted_topic_cannot_reach_its_successor() {
    let old = topic(1).await;
    let mut appender = old.appender(AppendOptions::default());
    appender.write(batch([("value", texts(["late"]))])).await.unwrap();
    old.store().delete_topic("t").await.unwrap();
    let new = create(old.store(), "t", 1).await;
    assert_eq!(appender.commit().await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(old.reload().await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(latest(&new).await, [0]);
}

#[tokio::test]
async fn reading_does_not_create_a_store() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("store");
    let store = Store::open(path.to_str().unwrap()).unwrap();
    assert!(store.topics().await.unwrap().is_empty());
    assert_eq!(store.topic("t").await.unwrap_err().kind(), ErrorKind::NotFound);
    for name in ["", ".", "..", "a/b", "é", &"x".repeat(250)] {
        let error = store.create_topic(name, TopicOptions::default()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{name}");
    }
    assert!(!path.exists());
    create(&store, &"x".repeat(249), 1).await;
    assert_eq!(store.topics().await.unwrap().len(), 1);
}
