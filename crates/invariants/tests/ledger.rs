#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

use std::collections::BTreeMap;
use std::path::Path;

use custos_invariants::{Ledger, Module, Record, Stage};
use serde_json::{Value, json};

struct Log {
    ledger: Ledger,
    found: Vec<(String, u64, Vec<u64>)>,
}

/// A request under way. Its id is the record at which it began, and one of its own.
#[derive(Clone, Copy)]
struct Exchange {
    id: u64,
    began: u64,
}

impl Log {
    fn of(module: Module) -> Self {
        let mut log = Self { ledger: Ledger::open(Path::new(":memory:")).unwrap(), found: Vec::new() };
        log.add(&Record::Start { module });
        log
    }

    fn last(&self) -> u64 {
        self.ledger.coverage().last
    }

    fn add(&mut self, record: &Record) -> u64 {
        let number = self.last() + 1;
        let found = self.ledger.atomically(|ledger| ledger.apply(number, record.encode().unwrap().as_bytes())).unwrap();
        self.found.extend(found.into_iter().map(|it| (it.invariant, it.record, it.evidence)));
        number
    }

    fn begin(&self) -> Exchange {
        Exchange { id: fastrand::u64(..1 << 50), began: self.last() }
    }

    fn seal(&mut self, Exchange { id, began }: Exchange, stage: Stage, rows: Value) -> u64 {
        self.add(&Record::Rows {
            exchange: id,
            began,
            stage,
            client: None,
            rows: serde_json::from_value(rows).unwrap(),
        })
    }

    fn check_with(&mut self, horizon: u64) -> Vec<(String, u64, Vec<u64>)> {
        self.add(&Record::Check { horizon, module: None });
        std::mem::take(&mut self.found)
    }

    fn broken(&mut self) -> Vec<String> {
        self.check_with(self.last()).into_iter().map(|(name, ..)| name).collect()
    }

    fn rows(&self, table: &str) -> i64 {
        self.ledger.database().query_one(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0)).unwrap()
    }

    fn offer(&mut self, name: &str, old: &str, new: &str) -> Exchange {
        let push = self.begin();
        self.seal(push, Stage::Request, json!({"updates": [{"repo": "/r", "ref": name, "old": old, "new": new}]}));
        push
    }

    fn answer(&mut self, push: Exchange, name: &str, ok: bool) {
        self.seal(push, Stage::Response, json!({"results": [{"repo": "/r", "ref": name, "ok": ok}]}));
    }

    fn push(&mut self, name: &str, old: &str, new: &str) {
        let push = self.offer(name, old, new);
        self.answer(push, name, true);
    }

    fn show(&mut self, fetch: Exchange, refs: Value) -> u64 {
        self.seal(
            fetch,
            Stage::Response,
            json!({"listings": [{"repo": "/r", "low": "", "high": "~", "closes": true, "refs": refs}]}),
        )
    }

    fn list(&mut self, refs: Value) -> u64 {
        self.show(self.begin(), refs)
    }
}

#[test]
fn each_attack_on_refs_is_named_once_with_its_evidence_whether_or_not_the_rows_were_trimmed() {
    let attacks = [
        (json!({"main": "1", "old": "0"}), vec!["a ref was rolled back"]),
        (json!({"main": "9", "old": "0"}), vec!["a ref was moved without a push"]),
        (json!({"old": "0"}), vec!["a ref was deleted without a push"]),
        (json!({}), vec!["a ref was deleted without a push"; 2]),
        (
            json!({"invented": "2", "old": "0"}),
            vec!["a ref was deleted without a push", "a ref appeared without a push"],
        ),
    ];
    for ((refs, expected), trims) in attacks.iter().flat_map(|attack| [(attack, false), (attack, true)]) {
        let mut log = Log::of(Module::Git);
        log.list(json!({"main": "1", "old": "0"}));
        log.push("main", "1", "2");
        assert!(!trims || log.broken().is_empty());
        let shown = log.list(refs.clone());
        log.list(refs.clone());
        let found = log.check_with(log.last());
        assert_eq!(Vec::from_iter(found.iter().map(|it| it.0.as_str())), *expected);
        assert_eq!((found[0].1, &found[0].2[..]), (shown, &[3, 4][..]));
    }
}

#[test]
fn a_push_with_no_answer_may_land_late_but_not_after_the_ref_was_seen_at_rest() {
    let mut log = Log::of(Module::Git);
    log.list(json!({"main": "1"}));
    let lost = log.offer("main", "1", "2");
    log.list(json!({"main": "1"}));
    log.list(json!({"main": "2"}));
    assert!(log.check_with(lost.began).is_empty() && log.broken().is_empty());
    log.list(json!({"main": "2"}));
    log.list(json!({"main": "1"}));
    assert_eq!(log.broken(), ["a ref was rolled back"]);
}

#[test]
fn after_a_gap_nothing_is_judged_until_its_requests_are_over_and_then_all_is_learnt_anew() {
    let mut log = Log::of(Module::Git);
    log.list(json!({"main": "1"}));
    log.list(json!({"main": "bad"}));
    let gap = log.add(&Record::Gap { requests: 1 });
    log.list(json!({"main": "2"}));
    assert_eq!(log.check_with(gap - 1).len(), 1);
    let straddling = log.begin();
    assert!(log.check_with(straddling.began).is_empty());
    log.list(json!({"main": "3"}));
    log.show(straddling, json!({"main": "2"}));
    assert!(log.broken().is_empty());
    log.list(json!({}));
    assert_eq!((log.broken().len(), log.ledger.coverage().gaps, log.ledger.coverage().unjudged), (1, 1, 2));
}

/// Requests begin, take effect and end in a random order. `act` does one on the service's `data`, and gives its rows.
fn interleave(module: &Module, seed: u64, plan: fn(&mut fastrand::Rng) -> (Option<Value>, Act)) -> (Log, Data) {
    let (mut log, mut data, mut random) = (Log::of(module.clone()), Data::new(), fastrand::Rng::with_seed(seed));
    let (mut waiting, mut done) = (Vec::<(Exchange, Act)>::new(), Vec::<(Exchange, Value)>::new());
    for step in 0.. {
        match random.u8(..16) {
            _ if step > 600 && waiting.is_empty() && done.is_empty() => break,
            0..4 if step <= 600 => {
                let (exchange, (rows, act)) = (log.begin(), plan(&mut random));
                rows.map(|rows| log.seal(exchange, Stage::Request, rows));
                waiting.push((exchange, act));
            }
            4..9 if !waiting.is_empty() => {
                let (exchange, act) = waiting.swap_remove(random.usize(..waiting.len()));
                done.push((exchange, act(&mut data)));
            }
            9..14 if !done.is_empty() => {
                let (exchange, rows) = done.swap_remove(random.usize(..done.len()));
                // The answer to one in ten is lost.
                (random.u8(..10) > 0).then(|| log.seal(exchange, Stage::Response, rows));
            }
            14 => {
                let under_way = waiting.iter().map(|it| it.0.began).chain(done.iter().map(|it| it.0.began));
                assert_eq!(log.check_with(under_way.min().unwrap_or(log.last())), [], "seed {seed}");
            }
            _ => {}
        }
    }
    assert_eq!([log.broken(), log.broken()].concat(), [""; 0], "seed {seed}");
    assert_eq!(log.ledger.coverage().gaps, 0);
    (log, data)
}

type Data = BTreeMap<String, String>;
type Act = Box<dyn FnOnce(&mut Data) -> Value>;

#[test]
fn honest_pushes_and_fetches_in_any_order_raise_nothing_and_leave_a_row_for_each_ref() {
    for seed in 0..60 {
        let (mut log, refs) = interleave(&Module::Git, seed, |random| {
            if random.bool() {
                return (
                    None,
                    Box::new(
                        |refs| json!({"listings": [{"repo": "/r", "low": "", "high": "~", "closes": true, "refs": refs}]}),
                    ),
                );
            }
            let (name, new, ok) =
                (random.char('a'..='c').to_string(), ["", "1", "2", "3"][random.usize(..4)], random.u8(..4) > 0);
            let update = json!({"updates": [{"repo": "/r", "ref": name, "new": new}]});
            let push = move |refs: &mut Data| {
                ok.then(|| refs.insert(name.clone(), new.into()));
                refs.retain(|_, id| !id.is_empty());
                json!({"results": [{"repo": "/r", "ref": name, "ok": ok}]})
            };
            (Some(update), Box::new(push))
        });
        log.list(json!(refs));
        assert!(log.broken().is_empty() && log.broken().is_empty());
        assert_eq!((log.rows("states"), log.rows("readings")), (refs.len() as i64, 0), "seed {seed}");
    }
}

fn listing(files: &Data, folder: &str) -> Value {
    let entries = Data::from_iter(
        files.iter().filter_map(|(path, size)| Some((path.strip_prefix(folder)?.to_owned(), size.clone()))),
    );
    json!({"listings": [{"folder": folder, "low": "", "high": "~", "entries": entries}]})
}

#[test]
fn honest_uploads_moves_and_listings_in_any_order_raise_nothing_and_a_loss_after_them_does() {
    for seed in 0..60 {
        let (mut log, mut files) = interleave(&Module::Webdav, seed, |random| {
            let mut folders = ["p", "q", "r"];
            random.shuffle(&mut folders);
            let ([from, to, _], name, size) =
                (folders, random.char('a'..='b').to_string(), random.u8(1..4).to_string());
            let (folder, path) = (format!("/{from}/"), format!("/{from}/{name}"));
            match random.u8(..12) {
                0..3 => (
                    Some(json!({"changes": [{"folder": folder, "name": name, "is_tree": false}]})),
                    Box::new(move |files| {
                        files.insert(path, size.clone());
                        json!({"effects": [{"folder": folder, "name": name, "is_tree": false, "value": size, "hash": size}]})
                    }),
                ),
                3 => (
                    Some(json!({"changes": [{"folder": folder, "name": name, "is_tree": true}]})),
                    Box::new(move |files| match files.remove(&path) {
                        Some(_) => json!({"effects": [{"folder": folder, "name": name, "is_tree": true, "value": ""}]}),
                        None => json!({"refusals": [{"status": 404}]}),
                    }),
                ),
                4 => (
                    Some(
                        json!({"changes": [{"folder": "/", "name": to, "is_tree": true}, {"folder": "/", "name": from, "is_tree": true}]}),
                    ),
                    Box::new(move |files| {
                        files.retain(|path, _| !path.starts_with(&format!("/{to}/")));
                        *files = files
                            .iter()
                            .map(|(path, size)| (path.replace(&folder, &format!("/{to}/")), size.clone()))
                            .collect();
                        json!({"effects": [
                            {"folder": "/", "name": to, "is_tree": true, "from_folder": "/", "from_name": from},
                            {"folder": "/", "name": from, "is_tree": true, "value": ""},
                        ]})
                    }),
                ),
                5..8 => (None, Box::new(move |files| listing(files, &folder))),
                _ => (
                    None,
                    Box::new(move |files| {
                        let size = files.get(&path);
                        json!({"downloads": [{"folder": folder, "name": name, "value": size.map_or("", String::as_str), "hash": size, "is_page": false}]})
                    }),
                ),
            }
        });
        files.insert("/p/known".into(), "1".into());
        let upload = log.begin();
        log.seal(upload, Stage::Request, json!({"changes": [{"folder": "/p/", "name": "known", "is_tree": false}]}));
        log.seal(
            upload,
            Stage::Response,
            json!({"effects": [{"folder": "/p/", "name": "known", "is_tree": false, "value": "1"}]}),
        );
        log.seal(log.begin(), Stage::Response, listing(&files, "/p/"));
        assert!(log.broken().is_empty() && log.rows("windows") == 0, "seed {seed}");
        files.remove("/p/known");
        files.insert("/p/planted".into(), "1".into());
        log.seal(log.begin(), Stage::Response, listing(&files, "/p/"));
        assert_eq!(log.broken(), ["a file has vanished", "a file has appeared"], "seed {seed}");
    }
}

#[test]
fn a_folder_above_an_upload_may_appear_whenever_it_was_last_seen_missing_but_may_not_vanish() {
    let root = |entries: Value| json!({"listings": [{"folder": "/", "low": "", "high": "~", "entries": entries}]});
    let missing = json!({"downloads": [{"folder": "/", "name": "p", "value": "", "is_page": false}]});
    let place = json!([{"folder": "/p/sub/", "name": "a", "is_tree": false}]);
    for (sight, moment) in [root(json!({})), missing].iter().flat_map(|sight| [(sight, 0), (sight, 1), (sight, 2)]) {
        let mut log = Log::of(Module::Webdav);
        let (upload, look) = (log.begin(), log.begin());
        let mut steps = vec![
            (upload, Stage::Request, json!({"changes": place})),
            (upload, Stage::Response, json!({"effects": place})),
        ];
        steps.insert(moment, (look, Stage::Response, sight.clone()));
        for (exchange, stage, rows) in steps {
            log.seal(exchange, stage, rows);
        }
        assert!(log.broken().is_empty());
        log.seal(log.begin(), Stage::Response, root(json!({"p": "folder"})));
        assert_eq!(log.broken(), [""; 0], "{sight} at {moment}");

        log.seal(log.begin(), Stage::Request, json!({"changes": place}));
        log.seal(log.begin(), Stage::Response, root(json!({"q": "folder"})));
        assert_eq!(log.broken(), ["a file has vanished", "a file has appeared"], "{sight} at {moment}");
    }
}

#[test]
fn a_change_below_a_missing_path_excuses_no_file_there_and_a_refused_one_no_folder_either() {
    let root = |entries: Value| json!({"listings": [{"folder": "/", "low": "", "high": "~", "entries": entries}]});
    let place = json!([{"folder": "/p/", "name": "a", "is_tree": false}]);
    for (answer, planted) in [(json!({"effects": place}), "7"), (json!({"refusals": [{"status": 401}]}), "folder")] {
        let mut log = Log::of(Module::Webdav);
        log.seal(log.begin(), Stage::Response, root(json!({})));
        for _ in 0..20 {
            let upload = log.begin();
            log.seal(upload, Stage::Request, json!({"changes": place}));
            log.seal(upload, Stage::Response, answer.clone());
        }
        assert!(log.broken().is_empty() && log.rows("states") <= 2);
        log.seal(log.begin(), Stage::Response, root(json!({"p": planted})));
        assert_eq!(log.broken().len(), 1, "{answer}");
    }
}

#[test]
fn a_folder_that_was_first_listed_during_a_refused_change_below_it_has_not_appeared() {
    let root = json!({"listings": [{"folder": "/", "low": "", "high": "~", "entries": {"p": "folder"}}]});
    let mut log = Log::of(Module::Webdav);
    let upload = log.begin();
    log.seal(upload, Stage::Request, json!({"changes": [{"folder": "/p/sub/", "name": "a", "is_tree": false}]}));
    log.seal(log.begin(), Stage::Response, root.clone());
    log.seal(upload, Stage::Response, json!({"refusals": [{"status": 401}]}));
    log.seal(log.begin(), Stage::Response, root);
    assert_eq!(log.broken(), [""; 0]);
}

#[test]
fn sql_from_a_log_cannot_reach_files_and_a_slip_in_it_is_named() {
    let dir = std::env::temp_dir().join(format!("custos-attached-{}", std::process::id()));
    let valid = "CREATE TABLE t (time);\n-- == invariants\n-- none\nSELECT time FROM t;\n";
    for (sql, words) in [
        (format!("ATTACH '{}' AS other; {valid}", dir.display()), "too many attached"),
        (valid.replace("-- none\n", ""), "has no name"),
        (valid.replace("SELECT time", "SELECT 1"), "column `time`"),
        (valid.replace("invariants", "checks"), "is no section"),
        (format!("{valid}-- == trimming\nDELETE FROM u;"), "trimming is not valid"),
    ] {
        let error = format!("{:#}", Ledger::try_out(&Module::Json { sql }).unwrap_err());
        assert!(error.contains(words) && !dir.exists(), "{error}");
    }
}

#[test]
fn a_row_that_breaks_the_trimming_and_sql_that_is_not_valid_are_gaps_and_no_errors() {
    let sql = "CREATE TABLE t (time, a);\n-- == invariants\n-- bad\nSELECT time FROM t WHERE a = 'bad';\n\
               -- == trimming\nDELETE FROM t WHERE a ->> 'x';";
    let mut log = Log::of(Module::Json { sql: sql.into() });
    for _ in 0..2 {
        log.seal(log.begin(), Stage::Response, json!({"t": [{"a": "bad"}]}));
        assert_eq!([log.broken(), log.broken()].concat(), ["bad"]);
    }
    log.add(&Record::Start { module: Module::Json { sql: "nonsense".into() } });
    assert_eq!((log.broken().len(), log.ledger.coverage().gaps), (0, 3));
}
