//! The demo's processes: a collector, a node and a gateway, in a folder that goes with them.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use custos_host::os::listen::{self, Reserved};
use tempfile::TempDir;

pub(super) struct Site {
    dir: TempDir,
    daemons: Vec<Child>,
    _ports: Vec<Reserved>,
    pub(super) gateway: SocketAddr,
}

impl Site {
    pub(super) fn start(service: SocketAddr) -> Result<Self> {
        let ports = listen::reserve_free_ports(Ipv4Addr::LOCALHOST, 3)?;
        let (admin, node, gateway) = (ports[0].address, ports[1].address, ports[2].address);
        let mut site = Self { dir: tempfile::tempdir()?, daemons: Vec::new(), _ports: ports, gateway };
        site.run(&format!("custos-admin init --dir admin --listen {admin} --period 1s --timeout 900ms"))?;
        site.run(&format!("custos-node init --dir node --name files --fleet admin/fleet.toml --listen {node}"))?;
        site.run("custos-admin enrol --dir admin node")?;

        let identity = rcgen::generate_simple_self_signed([gateway.ip().to_string()])?;
        let (socket, user) = (site.path("gateway.sock"), rustix::process::getuid().as_raw());
        let source = format!("[sources.dav]\nkind = 'gateway'\nsocket = '{}'\nuser = '{user}'\n", socket.display());
        let settings = format!(
            "listen = '{gateway}'\nupstream = 'http://{service}'\ncertificate = 'certificate.pem'\nkey = 'key.pem'\n\
             module = 'webdav'\nnode-socket = 'gateway.sock'\nstate-dir = 'gateway'\n"
        );
        for (name, text) in [
            ("certificate.pem", identity.cert.pem()),
            ("key.pem", identity.key_pair.serialize_pem()),
            ("admin/config.toml", format!("version = 1\nlisten = '{admin}'\nhttp = 'off'\n")),
            ("node/config.toml", format!("version = 1\nlisten = '{node}'\n{source}")),
            ("gateway.toml", settings),
        ] {
            fs::write(site.path(name), text)?;
        }
        for line in
            ["custos-admin run --dir admin", "custos-node run --dir node", "custos-gateway run --config gateway.toml"]
        {
            let daemon = site.command(line).stderr(Stdio::null()).spawn()?;
            site.daemons.push(daemon);
        }
        Ok(site)
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Gives its standard output. A finding is no failure.
    pub(super) fn run(&self, line: &str) -> Result<String> {
        let program = line.split(' ').next().unwrap_or_default();
        let output = self.command(line).output().with_context(|| format!("the demo needs {program}; install it"))?;
        ensure!(
            matches!(output.status.code(), Some(0 | 1)),
            "`{line}` failed: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }

    /// A program beside this one comes before one on the path.
    fn command(&self, line: &str) -> Command {
        let mut words = line.split(' ');
        let program = words.next().unwrap_or_default();
        let beside = std::env::current_exe().ok().map(|own| own.with_file_name(program)).filter(|path| path.exists());
        let mut command = Command::new(beside.unwrap_or(program.into()));
        command.args(words).current_dir(self.dir.path()).stdin(Stdio::null());
        command
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        for daemon in &mut self.daemons {
            let _ = daemon.kill().and_then(|()| daemon.wait());
        }
    }
}
