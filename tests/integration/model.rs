//! Seeded runs of appends, passes, readers and collections, against a plain model in memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use lithify::arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch, StringArray};
use lithify::arrow::datatypes::{Int64Type, TimestampMillisecondType};
use lithify::object_store::memory::InMemory;
use lithify::{
    AppendOptions, CompactOptions, ErrorKind, FetchOptions, FixedClock, GcOptions, Policy, Start,
    Store, Topic, TopicOptions,
};

const HOUR: i64 = 3_600_000;
const DAY: i64 = 24 * HOUR;

/// A value is `{"n":<n>}`, and `None` is a tombstone.
#[derive(Clone, Debug, PartialEq)]
struct Record {
    offset: i64,
    timestamp: i64,
    key: Option<String>,
    n: Option<i64>,
}

/// One partition of the real thing, with a clock that the test moves.
struct Run {
    random: Rng,
    store: Store,
    now: i64,
}

impl Run {
    async fn new(seed: u64, policy: &str, settings: &[(&str, &str)]) -> Self {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let store = Store::new(Arc::new(InMemory::new())).with_seed(seed);
        let segment_bytes = ("segment.bytes", if random.bool() { "100" } else { "1MiB" });
        let mut options = TopicOptions::default();
        options.schema = Some("n BIGINT".into());
        (options.policy, options.unchecked) = (Some(Policy::load(policy).unwrap()), true);
        let settings = settings.iter().copied().chain([segment_bytes]);
        options.set = settings.map(|(name, value)| (name.into(), value.into())).collect();
        let run = Self { random, store, now: 100 * DAY };
        run.store().create_topic("t", options).await.unwrap();
        run
    }

    fn store(&self) -> Store {
        self.store.clone().with_clock(Arc::new(FixedClock(self.now)))
    }

    async fn topic(&self) -> Topic {
        self.store().topic("t").await.unwrap()
    }

    /// Appends a few records, of which some are tombstones, have no key or are dated oddly.
    async fn append(&mut self, first: i64) -> Vec<Record> {
        let (random, now) = (&mut self.random, self.now);
        let record = |offset, random: &mut Rng| Record {
            offset,
            timestamp: now + random.i64(-2..2) * DAY,
            key: (random.u8(..12) > 0).then(|| "k".repeat(random.usize(..4))),
            n: (random.u8(..4) > 0).then(|| random.i64(-9..10)),
        };
        let records: Vec<_> =
            (first..first + random.i64(1..6)).map(|o| record(o, random)).collect();
        let values = records.iter().map(|record| record.n.map(|n| format!(r#"{{"n":{n}}}"#)));
        let columns: [(_, ArrayRef); 3] = [
            ("timestamp", Arc::new(Int64Array::from_iter(records.iter().map(|r| r.timestamp)))),
            ("key", Arc::new(StringArray::from_iter(records.iter().map(|r| r.key.clone())))),
            ("value", Arc::new(StringArray::from_iter(values))),
        ];
        let batch = RecordBatch::try_from_iter(columns).unwrap();
        let appended = self.topic().await.append(batch, AppendOptions::default()).await.unwrap();
        assert_eq!(appended.partitions[0].first_offset, first);
        records
    }

    async fn compact(&self) {
        self.topic().await.compact(CompactOptions::default()).await.unwrap();
    }

    /// Steps of seven hours and a millisecond never land on the edge of a retention period.
    async fn wait_and_collect(&mut self) {
        self.now += self.random.i64(1..9) * (7 * HOUR + 1);
        self.store().gc(GcOptions::default()).await.unwrap();
    }

    async fn read(&self, topic: &str, at: Option<&str>) -> Vec<Record> {
        let mut options = FetchOptions::default();
        options.at = at.map(Into::into);
        let fetched = self.store().topic(topic).await.unwrap().fetch(options).await.unwrap();
        fetched.batches.iter().flat_map(|(_, batch)| records(batch)).collect()
    }
}

fn records(batch: &RecordBatch) -> Vec<Record> {
    let text = |name: &str, row| {
        let column = batch[name].as_binary_view();
        column.is_valid(row).then(|| String::from_utf8(column.value(row).into()).unwrap())
    };
    let n = |value: String| serde_json::from_str::<BTreeMap<String, i64>>(&value).unwrap()["n"];
    let record = |row| Record {
        offset: batch["offset"].as_primitive::<Int64Type>().value(row),
        timestamp: batch["timestamp"].as_primitive::<TimestampMillisecondType>().value(row),
        key: text("key", row),
        n: text("value", row).map(n),
    };
    (0..batch.num_rows()).map(record).collect()
}

/// What `compact,delete` does, written from its description.
#[derive(Default)]
struct Model {
    /// Each record with the instant that its age counts from, and when a pass first saw it.
    log: Vec<(Record, i64, Option<i64>)>,
    log_start: i64,
    next_offset: i64,
    /// An offset, and when it was set.
    cursor: Option<(i64, i64)>,
}

impl Model {
    fn records(&self) -> Vec<Record> {
        self.log.iter().map(|(record, ..)| record.clone()).collect()
    }

    fn pass(&mut self, now: i64) {
        let latest: BTreeMap<_, _> =
            self.records().into_iter().map(|r| (r.key, r.offset)).collect();
        let cursor = self.cursor.filter(|&(_, at)| now - at < 7 * DAY).map(|(offset, _)| offset);
        self.log.retain_mut(|(record, _, seen)| {
            let waited = now - *seen.get_or_insert(now) > DAY;
            let purged = record.n.is_none() && waited && cursor.is_none_or(|c| c > record.offset);
            record.key.is_none() || latest[&record.key] == record.offset && !purged
        });
        let expired =
            self.log.iter().take_while(|(_, from, _)| now - from > 6 * DAY + HOUR).count();
        self.log.drain(..expired);
    }
}

#[tokio::test]
async fn the_log_is_what_the_model_leaves() {
    for seed in 0..4 {
        let mut run = Run::new(seed, "compact,delete", &[("retention.ms", "145h")]).await;
        let mut model = Model::default();
        let mut frozen = Vec::new();
        for step in 0..50 {
            let (topic, now) = (run.topic().await, run.now);
            let somewhere = run.random.i64(model.log_start..=model.next_offset);
            match run.random.u8(..20) {
                0..7 => {
                    for record in run.append(model.next_offset).await {
                        let age_from = record.timestamp.min(now);
                        model.log.push((record, age_from, None));
                        model.next_offset += 1;
                    }
                }
                7..11 => {
                    run.compact().await;
                    model.pass(now);
                }
                11..16 => run.wait_and_collect().await,
                16 => {
                    topic.set_cursor("c", somewhere, None).await.unwrap();
                    model.cursor = Some((somewhere, now));
                }
                17 => {
                    topic.truncate(somewhere, None).await.unwrap();
                    model.log.retain(|(record, ..)| record.offset >= somewhere);
                    model.log_start = somewhere;
                }
                _ => {
                    let name = format!("step-{step}");
                    topic.create_checkpoint(&name, None).await.unwrap();
                    let forked = run.random.bool();
                    if forked {
                        topic.fork(&name, Some(&name)).await.unwrap();
                        topic.release_checkpoint(&name).await.unwrap();
                    }
                    frozen.push((name, forked, model.records()));
                }
            }
            let records = model.records();
            assert_eq!(run.read("t", None).await, records, "step {step}");
            let offsets = topic.offsets(Some(now - DAY)).await.unwrap().remove(0);
            let recent = records.iter().find(|record| record.timestamp >= now - DAY);
            assert_eq!(offsets.offset, recent.map(|record| record.offset), "step {step}");
            assert_eq!(offsets.latest, model.next_offset);
            let first = records.first().map_or(model.next_offset, |record| record.offset);
            assert!((model.log_start..=first).contains(&offsets.earliest), "step {step}");
            model.log_start = offsets.earliest;
        }
        for (name, forked, records) in frozen {
            let (topic, at) = if forked { (&*name, None) } else { ("t", Some(&*name)) };
            assert_eq!(run.read(topic, at).await, records, "{name}");
        }
    }
}

type Sums = BTreeMap<String, i64>;

fn add(sums: &mut Sums, records: Vec<Record>) {
    for (key, n) in records.into_iter().filter_map(|record| Some((record.key?, record.n))) {
        match n {
            Some(n) => *sums.entry(key).or_default() += n,
            None => drop(sums.remove(&key)),
        }
    }
}

/// A reader that adds up what it is given, and starts again when it is told to.
struct Adder {
    start: Start,
    sums: Sums,
    refusals: usize,
}

impl Adder {
    async fn read(&mut self, topic: &Topic, max_records: Option<u64>) {
        let mut options = FetchOptions::default();
        (options.start, options.max_records) = (self.start.clone(), max_records);
        let mut reader = match topic.reader(options.clone()).await {
            Err(error) if error.kind() == ErrorKind::PositionRefused => {
                self.sums.clear();
                self.refusals += 1;
                match &self.start {
                    Start::Cursor(name) => drop(topic.set_cursor(name, 0, None).await.unwrap()),
                    _ => options.start = Start::Earliest,
                }
                topic.reader(options).await.unwrap()
            }
            reader => reader.unwrap(),
        };
        while let Some((_, batch)) = reader.next().await.unwrap() {
            add(&mut self.sums, records(&batch));
        }
        reader.commit().await.unwrap();
        if !matches!(self.start, Start::Cursor(_)) {
            self.start = Start::Position(reader.position().clone());
        }
    }
}

#[tokio::test]
async fn readers_of_a_merged_log_arrive_at_the_true_sums() {
    let mut refusals = [0, 0];
    for seed in 0..4 {
        let settings = [("sum.field", "n"), ("cursor.expiry.ms", "-1")];
        let mut run = Run::new(seed, "sum", &settings).await;
        let (mut sums, mut next_offset) = (Sums::new(), 0);
        let mut readers = [Start::Earliest, Start::Cursor("c".into())].map(|start| Adder {
            start,
            sums: Sums::new(),
            refusals: 0,
        });
        for _ in 0..40 {
            match run.random.usize(..7) {
                reader @ 0..2 => {
                    readers[reader].read(&run.topic().await, Some(run.random.u64(..9))).await;
                }
                2..4 => {
                    let records = run.append(next_offset).await;
                    next_offset += records.len() as i64;
                    add(&mut sums, records);
                }
                4..6 => run.compact().await,
                _ => run.wait_and_collect().await,
            }
        }
        for (reader, refusals) in readers.iter_mut().zip(&mut refusals) {
            reader.read(&run.topic().await, None).await;
            assert_eq!(reader.sums, sums);
            *refusals += reader.refusals;
        }
    }
    assert!(refusals[0] > 0, "no position was ever crossed, so little was tested");
    assert_eq!(refusals[1], 0, "a live cursor is never crossed");
}
