//! The formulas against the paper, the Monte Carlo against the formulas, and the real protocol against that.

#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

use std::process::{Command, Output};

use serde_json::Value;

const EXAMPLE: &str = "--peers 100 --colluders 50 --replicas 4 --fanout 10 --period 60s --timeout 15s";
const AS_IN_THE_PAPER: &str = "--placement first-come --adversary reordering";

fn run(line: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_custos-sim")).args(line.split_whitespace()).output().unwrap()
}

fn text(line: &str) -> String {
    let output = run(line);
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn rows(line: &str) -> Vec<Value> {
    text(&format!("{line} --json")).lines().map(|row| serde_json::from_str(row).unwrap()).collect()
}

fn one(line: &str) -> Value {
    let [row] = rows(line).try_into().unwrap();
    row
}

#[track_caller]
fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// The seeds are fixed. A 95% interval that is stretched by half stays true under another seed too, nearly always.
#[track_caller]
fn assert_within(row: &Value, column: &str, expected: f64) {
    let [low, estimate, high] = ["_low", "", "_high"].map(|end| number(&row[format!("{column}{end}")]));
    let interval = estimate - 1.5 * (estimate - low)..=estimate + 1.5 * (high - estimate);
    assert!(interval.contains(&expected), "{column} should be {expected}: {row}");
}

#[test]
fn the_reference_values_come_out_of_the_formulas() {
    let odds = one(&format!("odds {EXAMPLE}"));
    let values = [&odds["case_a"]].into_iter().chain(odds["case_b"].as_array().unwrap());
    assert_eq!(
        Vec::from_iter(values.map(|it| format!("{:.3}", number(it) * 100.0))),
        ["5.873", "1.920", "3.294", "4.436", "4.426"]
    );
    assert_eq!(format!("{:.2}", number(&odds["total"]) * 100.0), "19.95");
    assert!((number(&one(&format!("attack {EXAMPLE}"))["unnoticed"]) - 0.192).abs() < 0.0015);
}

#[test]
#[ignore = "takes a minute of two cores; `cargo xtask release-check long` runs it"]
fn long_run_reproduces_the_papers_figures() {
    let dir = tempfile::tempdir().unwrap();
    let figures = rows(&format!("paper --plots {}", dir.path().display()));
    for (source, what, count, tolerance) in [
        ("Table IV", "", 12, 0.005),
        ("Section IX", "", 1, 0.002),
        ("Figure 5", "under T", 1, 0.003),
        ("Section X-E", "", 3, 0.001),
    ] {
        let is_wanted = |it: &&Value| {
            it["source"] == source && it["what"].to_string().contains(what) && it["published"].is_number()
        };
        let wanted = Vec::from_iter(figures.iter().filter(is_wanted));
        assert_eq!(wanted.len(), count);
        wanted.iter().for_each(|it| {
            assert!((number(&it["computed"]) / number(&it["published"]) - 1.0).abs() < tolerance, "{it}")
        });
    }
    for (name, words) in [("figure-5.svg", "w = 4"), ("figure-6.svg", "alert")] {
        assert!(std::fs::read_to_string(dir.path().join(name)).unwrap().contains(words));
    }
}

/// The expected values are the paper's own sum over m, in exact fractions with 60-digit Poisson weights.
#[test]
fn the_formulas_hold_at_the_extremes() {
    for (flags, log10) in [
        ("--peers 1000000 --colluders 100 --replicas 70", -293.9314698322),
        ("--peers 1000000 --colluders 1000 --replicas 3 --fanout 100 --timeout 9s", -3.9316532432),
    ] {
        assert!((number(&one(&format!("odds {flags}"))["log10_total"]) - log10).abs() < 1e-9, "{flags}");
    }
    assert!(text("odds --peers 1000000 --colluders 1000 --replicas 200").contains("e-6"));
    assert_eq!(
        (&one("odds --colluders 2")["total"], &one("odds --colluders 100")["total"]),
        (&0.0.into(), &1.0.into())
    );
}

#[test]
fn the_monte_carlo_agrees_with_the_formulas() {
    for flags in
        [EXAMPLE, "--peers 6 --colluders 3 --replicas 3 --fanout 6 --timeout 9s", "--peers 1000000 --colluders 30%"]
    {
        let odds = one(&format!("odds {flags}"));
        let attacks = rows(&format!("attack {flags} --distinct --adversary in-order,reordering,polling-invited"));
        for (attack, column) in attacks.iter().zip(["case_a", "total", "case_a"]) {
            assert_within(attack, "unnoticed", number(&odds[column]));
        }
    }
    // With r = 1 and no colluder, the block is lost if no challenge comes first, and found at the next.
    let late = one("attack --colluders 0 --replicas 1 --taken-after 5s --adversary in-order");
    assert_within(&late, "lost", (-2f64).exp());
    assert!((number(&late["detection_median_s"]) / (2.5 * 2f64.ln()) - 1.0).abs() < 0.015);
    let [free, limited] = rows("attack --adversary polling,polling-limited").try_into().unwrap();
    let honest_between_polls = 0.36 * 3600.0 * 3.0 / (10.0 * (3.0 + 3600.0 * 1.25 * 0.004));
    assert!(number(&free["unnoticed"]) > 0.99);
    assert_within(&limited, "unnoticed", (1.0 - f64::exp(-honest_between_polls)) / honest_between_polls);
}

#[test]
fn the_real_protocol_agrees_with_the_monte_carlo() {
    let flags = "--peers 149 --colluders 60 --replicas 3";
    let mesh = one(&format!("mesh {flags} --duration 8m --erasures 90"));
    let [in_order, dropping] = rows(&format!("attack {flags} --adversary in-order,dropping")).try_into().unwrap();
    assert_within(&mesh, "captured", number(&in_order["unnoticed"]));
    assert_within(&mesh, "detection_median_s", number(&dropping["detection_median_s"]));
    // An erasure that only colluders saw takes the collector's wait of 100 s. The model starts it at the first honest
    // head, and so somewhat later than a fleet does whose colluders report heads.
    let wait_to_model = 100.0..=number(&dropping["detection_p99_s"]) * 1.1;
    assert!(wait_to_model.contains(&number(&mesh["detection_p99_s"])), "{mesh} {dropping}");
    assert_eq!(
        (&mesh["erased"], &mesh["alerted"], &mesh["other_alerts"]),
        (&90.into(), &90.into(), &0.into()),
        "{mesh}"
    );
}

#[test]
fn loss_and_reboots_slow_a_fleet_and_lose_no_sample() {
    let flags = "mesh --peers 19 --colluders 0 --duration 5m --erasures 0";
    let (calm, rough) = (one(flags), one(&format!("{flags} --loss 20% --churn 50% --latency 100ms")));
    assert!(number(&rough["replication_median_s_low"]) > number(&calm["replication_median_s_high"]));
    assert_eq!((&calm["other_alerts"], &rough["never_replicated"]), (&0.into(), &0.into()));
    assert_eq!(calm, one(flags));
}

#[test]
fn a_seed_fixes_the_result_on_any_number_of_threads_and_no_success_gives_a_bound() {
    let play = |flags: &str| text(&format!("attack {EXAMPLE} --trials 300000 --csv {flags}"));
    assert!(play("--threads 1") == play("--threads 3") && play("--seed 2").lines().last() != play("").lines().last());
    let rare = one("attack --colluders 8 --replicas 8 --trials 1000");
    assert!(rare["unnoticed"].is_null() && (number(&rare["unnoticed_high"]) - 0.00383).abs() < 1e-5);
    assert!(text("attack --colluders 8 --replicas 8 --trials 1000").contains("< 0.38"));
    assert_eq!(one("attack --colluders 2 --trials 1000")["unnoticed"], 0.0);
}

#[test]
fn a_plan_meets_its_targets_and_no_cheaper_neighbour_does() {
    let plan = one(&format!("plan {AS_IN_THE_PAPER} --nodes 500 --colluders 25 --odds 1e-4 --detect-within 30s"));
    let [period, fanout, replicas] = ["period_s", "fanout", "replicas"].map(|it| number(&plan[it]));
    let flags = |replicas: f64| {
        format!("--peers 499 --colluders 25 --period {period}s --fanout {fanout} --replicas {replicas}")
    };
    let total = |replicas| number(&one(&format!("odds {}", flags(replicas)))["total"]);
    assert!(total(replicas) <= 1e-4 && total(replicas - 1.0) > 1e-4);
    assert!((27.0..30.0).contains(&number(&one(&format!("attack {}", flags(replicas)))["detection_p99_s"])));
    assert_eq!(
        plan["command"],
        format!("custos-admin set --period {period}s --fanout {fanout} --timeout 3000ms --replicas {replicas}")
    );
    assert_within(
        &one(&format!("attack {} --adversary polling-limited", flags(replicas))),
        "unnoticed",
        number(&plan["polling_odds"]),
    );
    assert!(
        number(
            &one(&format!("attack {}", flags(replicas).replace(&format!("{period}s"), &format!("{}s", period + 2.0))))
                ["detection_p99_s"]
        ) > 30.0
    );
    assert_within(
        &one(&format!("attack {} --adversary withholding --distinct", flags(replicas))),
        "unnoticed",
        number(&plan["withholding_odds"]),
    );
    let careful = one(
        "plan --placement first-come --adversary withholding --nodes 500 --colluders 25 --odds 1e-2 --detect-within 2m",
    );
    assert!(number(&careful["odds"]) <= 1e-2 && number(&careful["period_s"]) < 12.0, "{careful}");
    assert_eq!(one("plan --nodes 300 --colluders 1%")["colluders"], 3);
    for unmet in ["--colluders 90% --odds 1e-9", "--colluders 5 --detect-within 2s"] {
        let output = run(&format!("plan --nodes 500 {unmet}"));
        assert!(output.status.code() == Some(1) && String::from_utf8_lossy(&output.stdout).contains("nothing meets"));
    }
}

#[test]
fn a_plan_is_for_lots_and_against_the_strongest_adversary_unless_told() {
    let plan = one("plan --nodes 500 --colluders 25 --odds 1e-4");
    assert_eq!([&plan["placement"], &plan["adversary"]], ["lot", "withholding"]);
    let flags = format!("--peers 499 --colluders 25 --replicas {} --period {}s", plan["replicas"], plan["period_s"]);
    assert_eq!(plan["odds"], one(&format!("odds {flags}"))["case_a"]);
    assert!(plan["replicas"] == 4 && plan["command"].as_str().unwrap().ends_with("--placement lot"), "{plan}");

    let polled = one("plan --placement first-come --nodes 500 --colluders 5");
    assert!(polled["adversary"] == "polling" && polled["replicas"] == 6, "{polled}");
    let output = run("plan --placement first-come --nodes 500 --colluders 50");
    assert!(output.status.code() == Some(1) && String::from_utf8_lossy(&output.stdout).contains("--placement lot"));
}

#[test]
fn under_lots_the_monte_carlo_gives_every_adversary_case_a() {
    let case_a = number(&one("odds --colluders 25")["case_a"]);
    for attack in rows("attack --colluders 25 --placement lot --adversary in-order,reordering,withholding,polling") {
        assert_within(&attack, "unnoticed", case_a);
    }
}

/// Gives the rows under lots, and those under first-come.
fn assert_lots_hold(flags: &str, trials: u64, times_case_a: f64) -> [Vec<Value>; 2] {
    let by_lot = rows(&format!("mesh --adversary {flags} --placement lot --trials {trials}"));
    let first_come = rows(&format!("mesh --adversary {flags} --trials {}", trials.min(200)));
    for row in &by_lot {
        assert!(number(&row["unnoticed_high"]) < times_case_a * number(&row["case_a"]), "{row}");
        assert!(row["alert_longest_s"].as_f64() < Some(150.0), "{row}");
    }
    // These gain little from first-come: they wait for luck, or an auditor takes their bare head for silence.
    let meek = ["in-order", "reordering", "withholding", "dropping", "polling-limited", "polling-invited"];
    for row in first_come.iter().filter(|row| !meek.contains(&row["adversary"].as_str().unwrap())) {
        assert!(number(&row["unnoticed"]) > 0.75, "{row}");
    }
    [by_lot, first_come]
}

#[test]
fn every_adversary_is_played_against_the_real_machines() {
    let [by_lot, _] = assert_lots_hold("--peers 19 --colluders 3 --replicas 3 --fanout 3", 17, 200.0);
    assert!(by_lot.len() == 17 && by_lot.iter().all(|row| row["unnoticed"].is_null()), "{by_lot:?}");
}

#[test]
#[ignore = "takes five minutes of two cores; `cargo xtask release-check long` runs it"]
fn long_run_no_adversary_beats_case_a() {
    assert_lots_hold("--peers 40 --colluders 10% --replicas 1 --fanout 2", 400, 2.0);
    assert_lots_hold("--peers 40 --colluders 25% --replicas 2 --fanout 2", 600, 2.0);
}

#[test]
fn raw_samples_and_kinds_of_alert_add_up_to_the_results() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("samples.csv");
    let flags = "--peers 9 --colluders 0 --duration 4m --erasures 3 --churn 20% --downtime 11m";
    let results = rows(&format!("mesh {flags} --placement first-come,lot --loss 30% --samples {}", file.display()));
    let samples = std::fs::read_to_string(file).unwrap();
    for (row, result) in (1..).zip(&results) {
        let of = |name: &str| {
            let start = format!("{row},{name},");
            Vec::from_iter(samples.lines().filter_map(|line| line.strip_prefix(&start)?.parse::<f64>().ok()))
        };
        assert_eq!(of("gap").into_iter().reduce(f64::max), result["gap_longest_s"].as_f64());
        assert!(result["alerted"] == of("alert").len() && !of("replication").is_empty(), "{result}");
        let kinds = result.as_object().unwrap().iter().filter(|(name, _)| name.starts_with("other_alerts_"));
        assert_eq!(kinds.map(|(_, count)| number(count)).sum::<f64>(), number(&result["other_alerts"]));
        assert!(number(&result["other_alerts_unresponsive"]) > 0.0, "{result}");
    }
}

#[test]
fn a_sweep_gives_every_combination_and_a_plot() {
    let dir = tempfile::tempdir().unwrap();
    let plot = dir.path().join("odds.svg");
    let csv = text(&format!("odds --replicas 1..8 --colluders 10%,50% --csv --plot {}", plot.display()));
    assert!(csv.lines().count() == 17 && csv.starts_with("peers,"), "{csv}");
    assert_eq!(std::fs::read_to_string(plot).unwrap().matches("<polyline").count(), 2);
}

#[test]
fn impossible_parameters_are_named() {
    for (line, words) in [
        ("odds --peers 10 --colluders 11", "--colluders (f = 11) cannot exceed --peers (N = 10)"),
        ("attack --peers 10 --replicas 11", "--replicas (r = 11)"),
        ("mesh --timeout 10s", "--timeout (µ = 10s) must be shorter than --period"),
        ("odds --period 60", "needs a unit"),
        ("mesh --peers 10000 --duration 1h", "shorten --duration"),
        ("odds --plot x.svg", "needs a list or a range"),
        ("plan --nodes 1 --colluders 0", "--nodes (1)"),
    ] {
        let output = run(line);
        assert!(
            output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains(words),
            "{output:?}"
        );
    }
}
