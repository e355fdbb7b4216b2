//! Several guests on one network, which has no way out.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::{system_test, tools};

/// Runs `job` in a guest for each host, until all have ended. Each finds its name in `/job/host`. Gives the folder
/// that has each one's `/out`, as `HOST.out`.
pub(crate) fn run(job: &Path, first: &str, others: &[&str]) -> Result<PathBuf> {
    let (guest, dir) = (system_test::build_guest()?, &job.with_extension("hosts"));
    let _ = fs::remove_dir_all(dir);
    fs::create_dir_all(dir)?;
    // All before any guest starts: a new link changes a file's status, and a `tar` that is reading the file then fails.
    for host in others.iter().chain([&first]) {
        tools::run(Command::new("cp").args(["-r", "--link"]).arg(job).arg(dir.join(host)))?;
        fs::write(dir.join(host).join("host"), host)?;
    }
    // The network is a hub inside the first QEMU, which the others reach by socket files.
    let mut hub = vec!["hubport,id=net,hubid=0".to_owned()];
    for host in others {
        hub.push(format!("stream,id={host},server=on,addr.type=unix,addr.path={host}.socket"));
        hub.push(format!("hubport,id=port-{host},hubid=0,netdev={host}"));
    }
    let mut guests = vec![start(&guest, dir, first, 0, &hub)?];
    for (number, host) in (1..).zip(others) {
        while !dir.join(format!("{host}.socket")).exists() {
            ensure!(guests[0].try_wait()?.is_none(), "the first guest did not start");
            std::thread::sleep(Duration::from_millis(100));
        }
        let link = format!("stream,id=net,server=off,addr.type=unix,addr.path={host}.socket");
        guests.push(start(&guest, dir, host, number, &[link])?);
    }
    let statuses = guests.iter_mut().map(Child::wait).collect::<Result<Vec<_>, _>>()?;
    ensure!(statuses.iter().all(|it| it.success()), "a guest's job failed; the consoles are in {}", dir.display());
    Ok(dir.clone())
}

fn start(guest: &Path, dir: &Path, host: &str, number: u8, devices: &[String]) -> Result<Child> {
    let mut run = Command::new(system_test::scripts().join("run-guest.sh"));
    run.current_dir(dir).arg(std::path::absolute(guest)?).arg(host).arg(format!("{host}.out"));
    run.args(devices.iter().flat_map(|device| ["-netdev", device]));
    Ok(run.arg("-device").arg(format!("virtio-net-pci,netdev=net,romfile=,mac=52:54:00:00:00:0{number}")).spawn()?)
}
