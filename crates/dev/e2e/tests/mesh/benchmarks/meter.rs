//! CPU time, memory, and the spread of repeated runs.

use std::process::{Command, Stdio};
use std::{fmt, fs};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::time::{clock_getcpuclockid, clock_gettime};

/// User and system time of all of a running process's threads.
pub(crate) fn cpu_seconds(process: u32) -> f64 {
    let clock = clock_getcpuclockid(nix::unistd::Pid::from_raw(process as i32)).unwrap();
    std::time::Duration::from(clock_gettime(clock).unwrap()).as_secs_f64()
}

/// Runs it to its end, and gives its CPU seconds, whether it succeeded, and all that it said.
pub(crate) fn run(command: &mut Command) -> (f64, bool, String) {
    let of_children = || {
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
        (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6
    };
    let (before, output) = (of_children(), command.stdin(Stdio::null()).output().unwrap());
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
    (of_children() - before, output.status.success(), said)
}

#[track_caller]
pub(crate) fn run_well(command: &mut Command) -> (f64, String) {
    let (seconds, has_succeeded, said) = run(command);
    assert!(has_succeeded, "{command:?} failed: {said}");
    (seconds, said)
}

/// `field` is VmRSS or VmHWM.
pub(crate) fn memory_mib(process: u32, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

/// Shown as its median and its range.
#[derive(Clone, Default)]
pub(crate) struct Spread(pub(crate) Vec<f64>);

impl Spread {
    pub(crate) fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((sorted.len() - 1) as f64 * share).round() as usize]
    }

    pub(crate) fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// Run by run.
    pub(crate) fn over(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(one, other)| one / other).collect())
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, least, most] = [0.5, 0.0, 1.0].map(|share| self.quantile(share));
        let digits = f.precision().unwrap_or(0);
        write!(f, "{median:.digits$} ({least:.digits$} to {most:.digits$})")
    }
}

/// One line of the summary. `goals` are the figure to reach, and the one to aim for.
pub(crate) fn row(work: &str, measured: &Spread, unit: &str, digits: usize, [reach, aim]: [f64; 2]) {
    let meets = |goal: f64| if aim > reach { measured.median() >= goal } else { measured.median() <= goal };
    let verdict = if meets(aim) {
        "meets the aim"
    } else if meets(reach) {
        "reached"
    } else {
        "FALLS SHORT"
    };
    println!("= {work:<58} {:<32} {verdict}: {reach}, aim {aim}", format!("{measured:.digits$} {unit}"));
}
