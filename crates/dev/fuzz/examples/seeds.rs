//! Writes each target's seeds to a folder with its name, and prints the names.

use std::fs;
use std::path::PathBuf;

fn main() -> std::io::Result<()> {
    let corpus = PathBuf::from(std::env::args_os().nth(1).unwrap_or_default());
    for target in custos_fuzz::TARGETS {
        let dir = corpus.join(target.name);
        fs::create_dir_all(&dir)?;
        (target.seeds)()
            .iter()
            .zip(0..)
            .try_for_each(|(seed, number)| fs::write(dir.join(format!("seed-{number}")), seed))?;
        println!("{}", target.name);
    }
    Ok(())
}
