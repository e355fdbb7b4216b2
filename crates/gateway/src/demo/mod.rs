//! `custos-gateway demo`: a file server rolls a file back, and is caught.

mod service;
mod site;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use custos_host::cli::terminal::print;
use custos_web::Tls;
use service::Service;
use site::Site;
use ureq::http::Response;

const FILE: &str = "/contract.txt";
const VERSIONS: [&str; 2] = ["Alice pays 100.", "Alice pays 10."];
const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) fn run() -> Result<()> {
    let service = Service::start()?;
    let site = Site::start(service.address)?;
    let url = format!("https://{}{FILE}", site.gateway);
    let agent = custos_web::agent(&url.parse()?, &Tls::read(Some(&site.path("certificate.pem")), None)?, PATIENCE);
    wait_for("the gateway", || agent.head(&url).call().ok().filter(|response| response.status() == 404))?;
    print(format_args!("A gateway stands before a file server, at https://{}. A node seals for it.\n", site.gateway))?;

    for version in VERSIONS {
        let record = header(&agent.put(&url).send(version)?, "custos-record")?;
        print(format_args!("Alice saves {version:?}. The response names its record: {record}"))?;
    }
    print("\nThe provider restores a backup, and tells nobody.\n")?;
    service.roll_back(FILE);
    let mut response = agent.get(&url).header("Custos-Check", "1").call()?;
    let (record, result) = (header(&response, "custos-record")?, header(&response, "custos-check-result")?);
    print(format_args!("Alice reads {:?}, and asks for a check: {result}", response.body_mut().read_to_string()?))?;
    ensure!(result.starts_with("violated"), "the gateway has not noticed");

    let alerts =
        || site.run("custos-admin alerts --dir admin").ok().filter(|alerts| alerts.contains("invariant-broken"));
    print(format_args!("\nThe administrator has an alert:\n{}", wait_for("the alert", alerts)?))?;
    site.run("custos-reconstruct fetch --dir admin --node files --bundle files.custos")?;
    let number = record.rsplit('/').next().unwrap_or_default();
    let (offline, fleet) = ("custos-reconstruct", "--fleet admin/fleet.toml");
    for (says, line) in [
        ("The sealed log alone gives the same result", format!("{offline} check {fleet} files.custos --gateway dav")),
        (
            "A proof has only the records behind it",
            format!("{offline} prove files.custos --source dav --violation {number} --output proof"),
        ),
        ("A stranger needs only the fleet's public file", format!("{offline} verify {fleet} proof")),
    ] {
        print(format_args!("{says}:\n$ {line}\n{}", site.run(&line)?))?;
    }
    Ok(())
}

fn header<T>(response: &Response<T>, name: &str) -> Result<String> {
    Ok(response
        .headers()
        .get(name)
        .with_context(|| format!("the gateway has answered {}, with no {name}", response.status()))?
        .to_str()?
        .into())
}

fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return Ok(found);
        }
        ensure!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}
