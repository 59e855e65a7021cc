//! Real processes on real object stores, which `.ci/servers` starts on loopback.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::{Command, Output};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{scope, sleep};
use std::time::Duration;

use serde_json::{Value, json};

use crate::daemon::{Daemon, wait_until};
use crate::support::{KEY, Sandbox, server};

const PARTITIONS: i64 = 24;

/// A store under a prefix of its own, and the environment that leads to it.
struct Bucket {
    sandbox: Sandbox,
    environment: Vec<(&'static str, String)>,
}

impl Bucket {
    fn new(scheme: &str, mut environment: Vec<(&'static str, String)>) -> Self {
        let sandbox = Sandbox::new();
        let prefix = sandbox.path().file_name().unwrap().display();
        environment.push(("LITHIFY_STORE", format!("{scheme}://lithify/{prefix}/store")));
        Self { sandbox, environment }
    }

    fn s3(endpoint: String) -> Self {
        let user = ("AWS_ACCESS_KEY_ID", "lithify".into());
        Self::new(
            "s3",
            vec![("AWS_ENDPOINT_URL", endpoint), user, ("AWS_SECRET_ACCESS_KEY", KEY.into())],
        )
    }

    fn command(&self, args: &str) -> Command {
        let mut command = self.sandbox.command(&[]);
        command.args(shlex::split(args).unwrap()).envs(self.environment.clone());
        command
    }

    fn run(&self, args: &str) -> String {
        let Output { status, stdout, stderr } = self.command(args).output().unwrap();
        assert!(status.success(), "{args}: {status}\n{}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    fn json(&self, args: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{args} --json"))).unwrap()
    }

    fn create(&self, partitions: i64, settings: &str) {
        let schema = "data BIGINT, timestamp BIGINT, multiplicity BIGINT";
        let policy = "--policy multiplicity --unchecked";
        self.run(&format!(
            "topic create t --partitions {partitions} --schema '{schema}' {policy} {settings}"
        ));
    }

    /// Appends four records to each partition, and adds them to `model`.
    fn append(&self, partitions: i64, random: &mut fastrand::Rng, model: &mut Sums) {
        let name = format!("{}.jsonl", random.u64(..));
        let mut file = File::create(self.sandbox.path().join(&name)).unwrap();
        for row in 0..partitions * 4 {
            let (partition, multiplicity) = (row % partitions, random.i64(1..1000));
            let data = partition * 10 + random.i64(0..3);
            *model.entry(data).or_default() += multiplicity;
            let value = json!({"data": data, "timestamp": 0, "multiplicity": multiplicity});
            writeln!(file, "{}", json!({"partition": partition, "value": value.to_string()}))
                .unwrap();
        }
        // An append that outlasts the grace period may fail, or not know. Its id makes that harmless.
        let args = format!("append t {name} --id {name}");
        if !(0..5).any(|_| self.command(&args).output().unwrap().status.success()) {
            self.run(&args);
        }
    }

    /// Adds up the log itself, so that the policy is not its own judge.
    fn sums(&self) -> Sums {
        let mut sums = Sums::new();
        for line in self.run("fetch t").lines() {
            let record: Value = serde_json::from_str(line).unwrap();
            let value: Value = serde_json::from_str(record["value"].as_str().unwrap()).unwrap();
            *sums.entry(value["data"].as_i64().unwrap()).or_default() +=
                value["multiplicity"].as_i64().unwrap();
        }
        sums
    }

    fn maintainer(&self, name: &str, lease: &str) -> Daemon {
        let log = self.sandbox.path().join(name);
        Daemon::start(
            self.command(&format!("maintain --json --interval 500ms --lease {lease}")),
            log,
        )
    }
}

type Sums = BTreeMap<i64, i64>;

impl Daemon {
    /// The partition of each pass that it has committed.
    fn passes(&self) -> Vec<i64> {
        let passes = self.events().into_iter().filter(|event| event["message"] == "pass committed");
        passes.map(|event| event["partition"].as_i64().unwrap()).collect()
    }

    /// Freezes it in the middle of a pass, with the lease in its hands.
    fn freeze_in_a_pass(&self) {
        let in_a_pass =
            || self.events().last().is_some_and(|event| event["message"] == "pass started");
        wait_until("a maintainer is caught in a pass", || {
            in_a_pass() && {
                self.signal("STOP");
                let caught = in_a_pass();
                if !caught {
                    self.signal("CONT");
                }
                caught
            }
        });
    }
}

#[test]
fn three_maintainers_share_the_work_and_do_it_once() {
    let Some(bucket) = server("LITHIFY_TEST_S3").map(Bucket::s3) else { return };
    let mut model = Sums::new();
    bucket.create(PARTITIONS, "--set compaction.paused=true");
    bucket.append(PARTITIONS, &mut fastrand::Rng::with_seed(1), &mut model);
    let mut fleet = ["a", "b", "c"].map(|name| bucket.maintainer(name, "60s"));
    wait_until("all have started", || fleet.iter().all(|daemon| !daemon.events().is_empty()));
    bucket.run("topic alter t --unset compaction.paused --unchecked");

    let passes = |fleet: &[Daemon]| fleet.iter().flat_map(Daemon::passes).collect::<Vec<_>>();
    wait_until("every partition is compacted", || passes(&fleet).len() >= PARTITIONS as usize);
    fleet.iter_mut().for_each(Daemon::terminate);
    let mut partitions = passes(&fleet);
    partitions.sort_unstable();
    assert_eq!(partitions, Vec::from_iter(0..PARTITIONS));
    assert!(fleet.iter().all(|daemon| !daemon.passes().is_empty()), "one took no share");
    assert_eq!(bucket.sums(), model);
    assert_eq!(bucket.run("fetch t").lines().count(), model.len());
    assert_eq!(bucket.json("maintain --once")["passes"], 0);
}

#[test]
fn killed_and_frozen_maintainers_lose_nothing_and_count_nothing_twice() {
    /// Stops the appenders also when the test fails.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    let Some(bucket) = server("LITHIFY_TEST_S3").map(Bucket::s3) else { return };
    bucket.create(PARTITIONS, "--set gc.grace.ms=5s --set min.cleanable.dirty.ratio=0.1");
    let mut fleet = ["a", "b", "c"].map(|name| bucket.maintainer(name, "1s"));
    let (done, mut models) = (AtomicBool::new(false), [Sums::new(), Sums::new()]);
    scope(|scope| {
        let _stop = Stop(&done);
        for (seed, model) in (0..).zip(&mut models) {
            let (bucket, done, mut random) = (&bucket, &done, fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                while !done.load(Relaxed) {
                    bucket.append(PARTITIONS, &mut random, model);
                    sleep(Duration::from_millis(random.u64(500..2000)));
                }
            });
        }
        for round in 0..2 {
            fleet[0].freeze_in_a_pass();
            fleet[1].freeze_in_a_pass();
            fleet[1] = bucket.maintainer(&format!("b{round}"), "1s");
            // Past the lease, and in the second round past the grace period too.
            sleep(Duration::from_secs([2, 8][round]));
            let before = fleet[0].passes().len();
            fleet[0].signal("CONT");
            wait_until("the frozen one is back at work", || fleet[0].passes().len() > before + 1);
        }
    });
    fleet.iter_mut().for_each(Daemon::terminate);

    let [mut model, other] = models;
    other.into_iter().for_each(|(data, sum)| *model.entry(data).or_default() += sum);
    assert_eq!(bucket.sums(), model);
    let state =
        bucket.run("query 'SELECT data, multiplicity FROM state.t ORDER BY data' --format csv");
    assert!(
        state.lines().skip(1).eq(model.iter().map(|(data, sum)| format!("{data},{sum}"))),
        "{state}"
    );
    assert_eq!(bucket.json("verify")["problems"], json!([]));
}

fn lives_its_whole_life(bucket: &Bucket, strays: u64) {
    let mut model = Sums::new();
    bucket.create(2, "");
    bucket.append(2, &mut fastrand::Rng::with_seed(1), &mut model);
    assert_eq!(bucket.json("maintain --once")["passes"], 2);
    let collected = bucket.json("gc --now 2100-01-01");
    assert_eq!(
        (&collected["retained"]["live"], &collected["retained"]["grace"]),
        (&json!(2), &json!(0))
    );
    assert_eq!(collected["retained"]["unrecognised"], strays);
    assert_eq!(bucket.sums(), model);
    assert_eq!(bucket.json("verify")["ok"], true);
    let store = &bucket.environment.last().unwrap().1;
    assert!(bucket.run("files t").lines().all(|url| url.starts_with(&format!("{store}/logs/"))));
}

#[test]
fn an_s3_url_works_beside_keys_that_are_no_paths() {
    let Some(endpoint) = server("LITHIFY_TEST_S3") else { return };
    let bucket = Bucket::s3(endpoint.clone());
    let store = bucket.environment.last().unwrap().1.replace("s3:/", &endpoint);
    for key in ["topics/line%0Abreak.json", "logs/tab%09"] {
        let mut curl = Command::new("curl");
        curl.args(["--fail", "--silent", "--noproxy", "*", "-X", "PUT", "--data", ""]);
        curl.args(["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", &format!("lithify:{KEY}")]);
        curl.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", &format!("{store}/{key}")]);
        assert!(curl.status().unwrap().success(), "{key}");
    }
    lives_its_whole_life(&bucket, 2);
    let absent = bucket.command("topic list --store s3://absent").output().unwrap();
    assert!(String::from_utf8_lossy(&absent.stderr).contains("the bucket does not exist"));
}

#[test]
fn an_azure_url_works_with_a_connection_string() {
    let Some(endpoint) = server("LITHIFY_TEST_AZURE") else { return };
    let connection = format!("AccountName=lithify;AccountKey={KEY};BlobEndpoint={endpoint}");
    lives_its_whole_life(
        &Bucket::new("az", vec![("AZURE_STORAGE_CONNECTION_STRING", connection)]),
        0,
    );
}

/// What `topic create` says of an S3 look-alike that gives these statuses and bodies.
fn refusal_of(answer: fn(&str) -> (u16, String)) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut bucket = Bucket::s3(format!("http://{}", listener.local_addr().unwrap()));
    bucket.environment.push(("AWS_SESSION_TOKEN", "dummy-session-token".into()));
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let mut stream = BufReader::new(stream.unwrap());
            let lines = stream.by_ref().lines().map_while(Result::ok);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let length = request.iter().find_map(|line| line.strip_prefix("content-length: "));
            stream.read_exact(&mut vec![0; length.map_or(0, |n| n.parse().unwrap())]).unwrap();
            let (status, body) = answer(&request.join("\n"));
            let headers =
                format!("ETag: \"1\"\r\nConnection: close\r\nContent-Length: {}", body.len());
            write!(stream.get_mut(), "HTTP/1.1 {status} -\r\n{headers}\r\n\r\n{body}").ok();
        }
    });
    let output = bucket.command("topic create t").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_store_that_ignores_conditions_is_refused() {
    let said =
        refusal_of(|request| (if request.starts_with("PUT") { 200 } else { 404 }, String::new()));
    assert!(said.contains("ignores conditional writes (If-None-Match)"), "{said}");
}

#[test]
fn an_error_that_quotes_the_request_gives_no_secret_away() {
    let said = refusal_of(|request| {
        (
            403,
            format!(
                "<Error><Code>AccessDenied</Code><CanonicalRequest>{request}</CanonicalRequest></Error>"
            ),
        )
    });
    assert!(said.contains("AccessDenied") && said.contains("check the credentials"), "{said}");
    assert!(
        ["dummy-session-token", KEY, "Signature="].iter().all(|secret| !said.contains(secret)),
        "{said}"
    );
}
