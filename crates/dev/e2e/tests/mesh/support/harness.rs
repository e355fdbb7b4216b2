//! Real daemons in a temporary folder, on a loopback address of their own.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use custos_host::fleet::fleet_file::{FleetFile, read_roster};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// Far more than anything takes. It only keeps a broken build from hanging.
const PATIENCE: Duration = Duration::from_secs(180);
/// Rounds come quickly. No test may rest on a node meeting this µ: one that misses it is audited in a later round, and
/// raises only `unresponsive`, which `lasting_alerts` leaves out.
pub(crate) const QUICK: &str = "--period 2s --fanout 2 --timeout 1900ms --replicas 2";
pub(crate) const NODES: [&str; 5] = ["n1", "n2", "n3", "n4", "n5"];

/// Builds the three commands, unless `CUSTOS_BIN_DIR` says where they are.
static BINARIES: LazyLock<PathBuf> = LazyLock::new(|| {
    if let Some(dir) = std::env::var_os("CUSTOS_BIN_DIR") {
        return dir.into();
    }
    let dir = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
    let mut build = Command::new(env!("CARGO"));
    // With the tests as targets too, the features are those of `cargo test`, so nothing is built twice.
    build
        .args(["build", "--quiet", "--workspace", "--bins", "--tests"])
        .args(dir.ends_with("release").then_some("--release"));
    // Build scripts watch the variables that cargo gave this process, and would run again.
    std::env::vars()
        .filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        .for_each(|(name, _)| {
            build.env_remove(name);
        });
    assert!(build.status().unwrap().success(), "the commands do not build");
    dir
});

pub(crate) struct Mesh {
    binaries: PathBuf,
    daemons: BTreeMap<String, Child>,
    dir: TempDir,
    ip: String,
    /// Each node then has a network namespace with its name, and `ip` is only their network.
    has_namespaces: bool,
    is_verbose: bool,
}

pub(crate) struct Ran {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: String,
}

impl Ran {
    pub(crate) fn text(&self) -> String {
        format!("{}{}", String::from_utf8_lossy(&self.stdout), self.stderr)
    }
}

impl Mesh {
    pub(crate) fn empty() -> Self {
        // No address comes twice in a process, since some of the tests' own servers listen until it ends.
        static MESHES: AtomicU32 = AtomicU32::new(1);
        let (process, mesh) = (1 + std::process::id() % 4000, MESHES.fetch_add(1, Ordering::Relaxed));
        let ip = Ipv4Addr::from(127 << 24 | process << 12 | mesh).to_string();
        Self {
            binaries: BINARIES.clone(),
            daemons: BTreeMap::new(),
            dir: tempfile::tempdir().unwrap(),
            ip,
            has_namespaces: false,
            is_verbose: false,
        }
    }

    pub(crate) fn at(mut self, ip: &str) -> Self {
        self.ip = ip.into();
        self
    }

    pub(crate) fn in_namespaces(mut self, network: &str) -> Self {
        self.has_namespaces = true;
        self.at(network)
    }

    /// Initialized and enrolled, with nothing running. Each of `nodes` is a name and any flags for its `init`.
    pub(crate) fn enrolled(parameters: &str, nodes: &[&str]) -> Self {
        Self::empty().with_fleet(parameters, nodes)
    }

    /// Its commands are those in that folder.
    pub(crate) fn of_build(mut self, binaries: &Path) -> Self {
        self.binaries = binaries.into();
        self
    }

    pub(crate) fn with_fleet(self, parameters: &str, nodes: &[&str]) -> Self {
        // So a benchmark can be run under other terms than a new fleet's.
        let terms = std::env::var("CUSTOS_INIT_FLAGS").unwrap_or_default();
        self.ok(&format!("custos-admin init --dir admin --listen {} {parameters} {terms}", self.address("admin")));
        nodes.iter().for_each(|node| self.add_node(node));
        self
    }

    pub(crate) fn running(parameters: &str, nodes: &[&str]) -> Self {
        Self::empty().with_running_fleet(parameters, nodes)
    }

    pub(crate) fn with_running_fleet(self, parameters: &str, nodes: &[&str]) -> Self {
        let mut mesh = self.with_fleet(parameters, nodes);
        mesh.start_all(nodes);
        mesh
    }

    pub(crate) fn init_node(&self, node: &str) {
        let name = name_of(node);
        self.ok(&format!(
            "custos-node init --dir {name} --listen {} --fleet admin/fleet.toml --name {node}",
            self.address(name)
        ));
    }

    pub(crate) fn add_node(&self, node: &str) {
        self.init_node(node);
        self.ok(&format!("custos-admin enrol --dir admin {}/enrol.json", name_of(node)));
    }

    /// The ports lie below the kernel's ephemeral range, so a restart finds its port free.
    pub(crate) fn address(&self, name: &str) -> String {
        let number = name.trim_start_matches('n').parse::<u16>().ok();
        match self.has_namespaces {
            true => format!("{}.{}:17400", self.ip, number.unwrap_or(100)),
            false => format!("{}:{}", self.ip, 17400 + number.unwrap_or(0)),
        }
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(crate) fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(self.binaries.join(words.next().unwrap()));
        command.args(words).current_dir(self.dir.path()).env("XDG_CACHE_HOME", self.path("cache")).stdin(Stdio::null());
        command
    }

    pub(crate) fn run(&self, line: &str) -> Ran {
        let (stdout, stderr) = (tempfile::NamedTempFile::new().unwrap(), tempfile::NamedTempFile::new().unwrap());
        let mut command = self.command(line);
        let mut process =
            Killed(command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap()).spawn().unwrap());
        let status = wait_for(line, || process.0.try_wait().unwrap()).code();
        Ran { status, stdout: fs::read(stdout).unwrap(), stderr: fs::read_to_string(stderr).unwrap() }
    }

    #[track_caller]
    pub(crate) fn ok(&self, line: &str) -> Ran {
        self.expect(line, 0, "")
    }

    #[track_caller]
    pub(crate) fn expect(&self, line: &str, status: i32, words: &str) -> Ran {
        let ran = self.run(line);
        assert!(
            ran.status == Some(status) && ran.text().contains(words),
            "`{line}` gave {:?}: {}",
            ran.status,
            ran.text()
        );
        ran
    }

    /// Starts the daemon in the folder `name`, and waits until it is ready.
    pub(crate) fn start(&mut self, name: &str) {
        self.spawn(name, None);
        self.wait_for_daemon(name);
    }

    /// Starts the daemon without waiting for it. `preload` is C that stands between it and its libraries.
    pub(crate) fn spawn(&mut self, name: &str, preload: Option<&str>) {
        let program = if !is_node(name) { "custos-admin" } else { "custos-node" };
        let environment = preload.map(|code| ("LD_PRELOAD", self.compile_preload(code)));
        let mut command = self.command(&format!("{program} run --dir {name}"));
        if self.has_namespaces && is_node(name) {
            let inner = std::mem::replace(&mut command, Command::new("ip"));
            command
                .args(["netns", "exec", name])
                .arg(inner.get_program())
                .args(inner.get_args())
                .current_dir(self.path(""));
        }
        self.spawn_as(name, command.envs(environment));
    }

    /// Gives the library, for `LD_PRELOAD`.
    pub(crate) fn compile_preload(&self, code: &str) -> PathBuf {
        fs::write(self.path("preload.c"), code).unwrap();
        let mut compile = Command::new("cc");
        compile.args(["-shared", "-fPIC", "-o", "preload.so", "preload.c"]).current_dir(self.path(""));
        assert!(compile.status().unwrap().success());
        self.path("preload.so")
    }

    /// Runs `command` as the daemon in the folder `name`, without waiting for it.
    pub(crate) fn spawn_as(&mut self, name: &str, command: &mut Command) {
        let log = File::options().create(true).append(true).open(self.path(format!("{name}.txt"))).unwrap();
        command.current_dir(self.path("")).envs(self.is_verbose.then_some(("CUSTOS_LOG", "debug")));
        let daemon = command.stdin(Stdio::null()).stderr(log).spawn().unwrap();
        assert!(self.daemons.insert(name.into(), daemon).is_none(), "{name} is running already");
    }

    pub(crate) fn wait_for_daemon(&mut self, name: &str) {
        self.wait_for_answer(name);
        wait_until(&format!("{name} has its index"), || !is_node(name) || self.status(name)["opening_index"] == false);
    }

    pub(crate) fn wait_for_answer(&mut self, name: &str) {
        let (program, probe) = if !is_node(name) { ("custos-admin", "alerts") } else { ("custos-node", "status") };
        wait_until(&format!("{name} answers"), || {
            assert_eq!(self.daemons.get_mut(name).unwrap().try_wait().unwrap(), None, "{name} ended");
            self.run(&format!("{program} {probe} --dir {name}")).status != Some(2)
        });
    }

    /// Starts the collector and those of `nodes` that are not running, and waits until each has the roster.
    pub(crate) fn start_all(&mut self, nodes: &[&str]) {
        for name in ["admin"].into_iter().chain(nodes.iter().map(|node| name_of(node))) {
            if !self.daemons.contains_key(name) {
                self.start(name);
            }
        }
        for name in nodes.iter().map(|node| name_of(node)) {
            wait_until(&format!("{name} is enrolled"), || self.status(name)["enrolled"] == true);
            // A node that is killed before its first block has no unclean restart to admit.
            wait_until(&format!("{name} has a block"), || self.status(name)["blocks"] != 0);
        }
    }

    pub(crate) fn wait_for_roster(&self, nodes: &[&str], version: u64) {
        for node in nodes {
            wait_until(&format!("{node} has roster {version}"), || self.status(node)["roster_version"] == version);
        }
    }

    /// A command that changes the roster waits only for the collector.
    pub(crate) fn wait_until_the_roster_has_spread(&self) {
        let fleet = FleetFile::read(&self.path("admin/fleet.toml")).unwrap().id();
        let version = read_roster(&self.path("admin"), &fleet).unwrap().fleet.roster().version;
        let running = Vec::from_iter(self.daemons.keys().map(String::as_str).filter(|name| is_node(name)));
        self.wait_for_roster(&running, version);
    }

    /// A node that stops waits only 2µ for its last blocks to be copied, which `QUICK` makes too short to rely on.
    pub(crate) fn allow_a_long_handover(&self) {
        self.ok("custos-admin set --dir admin --period 20s --timeout 15s");
        self.wait_until_the_roster_has_spread();
    }

    pub(crate) fn start_verbose(&mut self, nodes: &[&str]) {
        self.is_verbose = true;
        self.start_all(nodes);
    }

    pub(crate) fn process(&self, name: &str) -> u32 {
        self.daemons[name].id()
    }

    pub(crate) fn stop(&mut self, name: &str) {
        self.signal(name, Signal::TERM);
        let status = wait_for(&format!("{name} stops"), || self.daemons.get_mut(name).unwrap().try_wait().unwrap());
        self.daemons.remove(name);
        assert_eq!(status.code(), Some(0), "{name} did not stop cleanly");
    }

    pub(crate) fn has_ended(&mut self, name: &str) -> Option<std::process::ExitStatus> {
        self.daemons.get_mut(name).unwrap().try_wait().unwrap()
    }

    pub(crate) fn kill(&mut self, name: &str) {
        drop(Killed(self.daemons.remove(name).unwrap()));
    }

    pub(crate) fn signal(&self, name: &str, signal: Signal) {
        kill_process(Pid::from_child(&self.daemons[name]), signal).unwrap();
    }

    pub(crate) fn peak_memory_mib(&self, name: &str) -> u64 {
        peak_memory_mib(&self.daemons[name]).unwrap()
    }

    pub(crate) fn said(&self, name: &str) -> String {
        fs::read_to_string(self.path(format!("{name}.txt"))).unwrap()
    }

    /// `flags` go to `feed` beside the source.
    pub(crate) fn feed(&self, node: &str, source: &str, bytes: &[u8], flags: &str) {
        fs::write(self.path("input"), bytes).unwrap();
        self.ok(&format!("custos-node feed --dir {node} --source {source} {flags} input"));
    }

    #[track_caller]
    pub(crate) fn fetch(&self, node: &str, source: &str, status: i32) -> Ran {
        self.expect(&format!("custos-reconstruct fetch --dir admin --node {node} --source {source}"), status, "")
    }

    pub(crate) fn status(&self, node: &str) -> Value {
        serde_json::from_slice(&self.ok(&format!("custos-node status --dir {node} --json")).stdout).unwrap()
    }

    /// Past ones too.
    pub(crate) fn alerts(&self) -> Vec<Value> {
        let ran = self.run("custos-admin alerts --dir admin --all --json");
        let alerts = json_lines(&ran.stdout);
        assert_eq!(ran.status, Some(i32::from(alerts.iter().any(|alert| alert["state"] == "open"))), "{}", ran.stderr);
        alerts
    }

    /// Each alert but the passing `unresponsive` ones, as "kind node", sorted.
    pub(crate) fn lasting_alerts(&self) -> Vec<String> {
        let lasting = self.alerts().into_iter().filter(|alert| alert["kind"] != "unresponsive");
        let mut lasting: Vec<_> =
            lasting.map(|alert| format!("{} {}", alert["kind"], alert["node"]).replace('"', "")).collect();
        lasting.sort();
        lasting
    }

    pub(crate) fn wait_for_alert(&self, kind: &str, node: &str) -> Value {
        let find = || self.alerts().into_iter().find(|alert| alert["kind"] == kind && alert["node"] == node);
        wait_for(&format!("{kind} is raised on {node}"), find)
    }

    pub(crate) fn open_alerts(&self, kind: &str) -> Vec<Value> {
        self.alerts().into_iter().filter(|alert| alert["kind"] == kind && alert["state"] == "open").collect()
    }

    /// One of the collector's, with its labels, if it serves them where it does by default.
    pub(crate) fn metric(&self, name: &str) -> Option<u64> {
        let metrics = crate::operation::monitoring::ask(&self.address("n80"), "GET /metrics");
        metrics.lines().find_map(|line| line.strip_prefix(&format!("custos_collector_{name} "))?.parse().ok())
    }

    pub(crate) fn report(&self, node: &str) -> Value {
        let ran = self.run(&format!("custos-admin report --dir admin --node {node} --json"));
        serde_json::from_slice::<Value>(&ran.stdout).unwrap_or_else(|_| panic!("{}", ran.stderr))["nodes"][0].take()
    }

    /// Waits until the report has a final word on every block that `node` has now, and gives its ranges.
    pub(crate) fn wait_until_settled(&self, node: &str) -> Vec<Value> {
        let blocks = self.status(node)["blocks"].as_u64();
        wait_for(&format!("the report has settled all of {node}"), || {
            let report = self.report(node);
            let ranges = report["ranges"].as_array().unwrap();
            let is_pending = |range: &Value| range["state"] == "partial" || range["state"] == "unverified";
            (report["blocks"].as_u64() >= blocks && !ranges.iter().any(is_pending)).then(|| ranges.clone())
        })
    }

    /// Waits until `node` has answered so many more audits, which gives a false alarm its chance.
    pub(crate) fn wait_for_audits(&self, node: &str, count: u64) {
        let answered = || self.status(node)["audits_answered"].as_u64().unwrap();
        let goal = answered() + count;
        wait_until(&format!("{node} is audited {count} times"), || answered() >= goal);
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        std::mem::take(&mut self.daemons).into_values().for_each(|daemon| drop(Killed(daemon)));
        for name in ["admin"].iter().chain(&NODES).filter(|_| std::thread::panicking()) {
            eprintln!("--- {name}\n{}", fs::read_to_string(self.path(format!("{name}.txt"))).unwrap_or_default());
        }
    }
}

/// A process that ends when this is dropped.
pub(crate) struct Killed(pub(crate) Child);

impl Drop for Killed {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting: {what}");
        std::thread::sleep((began.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(200)));
    }
}

#[track_caller]
pub(crate) fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// `None` once the process has ended.
pub(crate) fn peak_memory_mib(process: &Child) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).ok()?;
    let kib = status.lines().find(|line| line.starts_with("VmHWM:"))?.split_whitespace().nth(1)?;
    Some(kib.parse::<u64>().ok()?.div_ceil(1024))
}

/// 13,942 records that auditd 3.0.9 wrote in a Debian guest.
pub(crate) fn audit_log() -> Vec<u8> {
    zstd::decode_all(include_bytes!("../../../../../admin/data/audit-enriched.log.zst").as_slice()).unwrap()
}

pub(crate) fn json_lines(bytes: &[u8]) -> Vec<Value> {
    serde_json::Deserializer::from_slice(bytes).into_iter().map(Result::unwrap).collect()
}

pub(crate) fn files_under(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn is_node(dir: &str) -> bool {
    dir.starts_with('n')
}

fn name_of(node: &str) -> &str {
    node.split(' ').next().unwrap()
}
