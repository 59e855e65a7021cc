//! lithify inside another program: append, compact, fetch and query a topic.
//!
//!     cargo run --example embed

use std::sync::Arc;

use lithify::arrow::array::{ArrayRef, RecordBatch, StringArray};
use lithify::datafusion::prelude::SessionContext;
use lithify::object_store::memory::InMemory;
use lithify::{AppendOptions, CompactOptions, FetchOptions, Policy, Start, Store, TopicOptions};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Or `Store::open("s3://bucket/prefix")`, or a directory.
    let store = Store::new(Arc::new(InMemory::new()));

    let mut options = TopicOptions::default();
    options.schema = Some("item TEXT, stock BIGINT".into());
    options.policy = Some(Policy::load("compact")?);
    let (topic, _warnings) = store.create_topic("stock", options).await?;

    let keys: ArrayRef = Arc::new(StringArray::from(vec!["bolt", "nut", "bolt"]));
    let values: ArrayRef = Arc::new(StringArray::from(vec![
        r#"{"item":"bolt","stock":40}"#,
        r#"{"item":"nut","stock":75}"#,
        r#"{"item":"bolt","stock":38}"#,
    ]));
    let batch = RecordBatch::try_from_iter([("key", keys), ("value", values)])?;
    // With an id, the append is safe to repeat after a crash.
    let mut options = AppendOptions::default();
    options.id = Some("delivery-1".into());
    for range in topic.append(batch, options).await?.partitions {
        println!("appended offsets {} to {}", range.first_offset, range.last_offset);
    }

    println!("{}", topic.compact(CompactOptions::default()).await?);

    // Read in pieces of at most 64 bytes. A position can be kept as text, and parsed again.
    let mut options = FetchOptions::default();
    options.max_bytes = Some(64);
    loop {
        let fetched = topic.fetch(options.clone()).await?;
        let records: usize = fetched.batches.iter().map(|(_, batch)| batch.num_rows()).sum();
        if records == 0 {
            break;
        }
        println!("fetched {records}, up to position {}", fetched.position);
        options.start = Start::Position(fetched.position);
    }

    // Each topic is a table in the caller's own DataFusion session.
    let session = SessionContext::new();
    store.register(&session).await?;
    session
        .sql("SELECT body['item'] AS item, body['stock'] AS stock FROM stock")
        .await?
        .show()
        .await?;
    Ok(())
}
