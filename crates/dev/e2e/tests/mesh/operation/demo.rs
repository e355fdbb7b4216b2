use std::fs::{self, File};
use std::os::unix::process::CommandExt;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::support::harness::{Killed, Mesh, wait_for, wait_until};

fn start_demo(mesh: &Mesh, arguments: &str) -> Killed {
    fs::create_dir_all(mesh.path("tmp")).unwrap();
    let said = File::create(mesh.path("demo.txt")).unwrap();
    let mut demo = mesh.command(&format!("custos-admin demo {arguments}"));
    // As a shell does, so that the test can press Ctrl-C.
    demo.process_group(0);
    Killed(demo.env("TMPDIR", mesh.path("tmp")).stdout(said.try_clone().unwrap()).stderr(said).spawn().unwrap())
}

/// The processes that work in the demo's folder.
fn processes(mesh: &Mesh) -> usize {
    let folders = fs::read_dir("/proc").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path().join("cwd")).ok());
    folders.filter(|folder| folder.starts_with(mesh.path("tmp"))).count()
}

fn assert_ends_tidily(mesh: &Mesh, mut demo: Killed, status: i32) -> String {
    assert_eq!(wait_for("the demo ends", || demo.0.try_wait().unwrap()).code(), Some(status), "{}", mesh.said("demo"));
    assert_eq!((processes(mesh), fs::read_dir(mesh.path("tmp")).unwrap().count()), (0, 0));
    mesh.said("demo")
}

#[test]
fn the_demo_catches_its_intruder_with_the_sample_or_any_file() {
    let mesh = Mesh::empty();
    fs::write(mesh.path("odd.log"), b"\0\xff no newline").unwrap();
    for (file, size) in [("", "696,731"), ("odd.log", "13")] {
        let said = assert_ends_tidily(&mesh, start_demo(&mesh, file), 0);
        assert!(said.matches(" unreadable\n").count() == 2 && said.contains("each verified"), "{said}");
        assert!(
            said.contains("tampered on web-1") && said.contains(&format!("identical to the input: {size} bytes")),
            "{said}"
        );
    }
    assert!(assert_ends_tidily(&mesh, start_demo(&mesh, "absent.log"), 2).contains("cannot read absent.log"));
}

#[test]
fn no_process_outlives_an_interrupted_or_killed_demo() {
    let mesh = Mesh::empty();
    // So much that the demo cannot be over before the signal comes.
    File::create(mesh.path("long.log")).unwrap().set_len(300 << 20).unwrap();
    let running_demo = || {
        let demo = start_demo(&mesh, "long.log");
        wait_until("its daemons run", || processes(&mesh) >= 4);
        demo
    };
    let demo = running_demo();
    kill_process_group(Pid::from_child(&demo.0), Signal::INT).unwrap();
    assert!(assert_ends_tidily(&mesh, demo, 2).contains("interrupted"));

    kill_process(Pid::from_child(&running_demo().0), Signal::KILL).unwrap();
    wait_until("its daemons are gone", || processes(&mesh) == 0);
}
