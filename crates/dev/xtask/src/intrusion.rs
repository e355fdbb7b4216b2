//! `cargo xtask release-check intrusion`: an intruder moves through three guests, and the tests follow the trail.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::system_test::{self, work_dir};
use crate::{package, tools};

const SERVERS: [&str; 3] = ["web-1", "app-1", "db-1"];

pub(crate) fn run() -> Result<()> {
    let capture = std::path::absolute(play()?)?;
    let mut tests = tools::cargo();
    tests.args(["test", "--locked", "--workspace", "--test", "mesh", "--", "--include-ignored", "intrusion::"]);
    tools::run(tests.current_dir(tools::root()).env("CUSTOS_CAPTURE", capture))
}

/// Gives the folder with the case, the fleet's file and the logs.
fn play() -> Result<PathBuf> {
    let (guest, dir) = (system_test::build_guest()?, work_dir().join("intrusion"));
    let _ = fs::remove_dir_all(&dir);
    package::build("1", package::UNCOMPRESSED, &dir.join("packages"))?;

    // The network is a hub inside the QEMU of `ops`, which the others reach by socket files. It has no way out.
    let mut hub = vec!["hubport,id=net,hubid=0".to_owned()];
    for server in SERVERS {
        hub.push(format!("stream,id={server},server=on,addr.type=unix,addr.path={server}.socket"));
        hub.push(format!("hubport,id=port-{server},hubid=0,netdev={server}"));
    }
    let mut guests = vec![start(&guest, &dir, "ops", 0, &hub)?];
    for (number, server) in (1..).zip(SERVERS) {
        while !dir.join(format!("{server}.socket")).exists() {
            ensure!(guests[0].try_wait()?.is_none(), "the first guest did not start");
            std::thread::sleep(Duration::from_millis(100));
        }
        let link = format!("stream,id=net,server=off,addr.type=unix,addr.path={server}.socket");
        guests.push(start(&guest, &dir, server, number, &[link])?);
    }
    let statuses = guests.iter_mut().map(Child::wait).collect::<Result<Vec<_>, _>>()?;
    ensure!(statuses.iter().all(|it| it.success()), "a guest's job failed; the consoles are in {}", dir.display());
    Ok(dir.join("ops.out"))
}

fn start(guest: &Path, dir: &Path, host: &str, number: u8, devices: &[String]) -> Result<Child> {
    let (scripts, job) = (tools::root().join("crates/dev/system-test"), dir.join(host));
    tools::run(Command::new("cp").arg("-r").arg(scripts.join("intrusion")).arg(&job))?;
    fs::copy(scripts.join("job/helpers.sh"), job.join("helpers.sh"))?;
    fs::write(job.join("host"), host)?;
    std::os::unix::fs::symlink("../packages", job.join("old"))?;
    let mut run = Command::new(scripts.join("run-guest.sh"));
    run.current_dir(dir).arg(std::path::absolute(guest)?).arg(host).arg(format!("{host}.out"));
    run.args(devices.iter().flat_map(|device| ["-netdev", device]));
    Ok(run.arg("-device").arg(format!("virtio-net-pci,netdev=net,romfile=,mac=52:54:00:00:00:0{number}")).spawn()?)
}
