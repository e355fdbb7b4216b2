//! Manual pages and shell completions, made from a command's own definition when it is packaged.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct Options {
    /// A folder such as /usr/share
    share: PathBuf,
}

pub fn write<Cli: CommandFactory>(Options { share }: Options) -> Result<()> {
    // The generators would list hidden commands too.
    let whole = Cli::command();
    let name = whole.get_name().to_owned();
    let mut command = clap::Command::new(name.clone())
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .after_help(format!(
            "{}\n\nThe manual is in /usr/share/doc/{name}. Begin with installing.md; configuration.md describes config.toml.",
            crate::cli::terminal::EXIT_STATUS_HELP
        ))
        .disable_help_subcommand(true)
        .subcommand_required(true)
        .args(whole.get_arguments().cloned())
        .subcommands(whole.get_subcommands().filter(|it| !it.is_hide_set()).cloned());
    let folder = |path: &str| fs::create_dir_all(share.join(path)).map(|()| share.join(path));
    let mut write = || {
        clap_mangen::generate_to(command.clone(), folder("man/man1")?)?;
        for (shell, path, file) in [
            (Shell::Bash, "bash-completion/completions", name.clone()),
            (Shell::Zsh, "zsh/vendor-completions", format!("_{name}")),
            (Shell::Fish, "fish/vendor_completions.d", format!("{name}.fish")),
        ] {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, &name, &mut script);
            fs::write(folder(path)?.join(file), script)?;
        }
        std::io::Result::Ok(())
    };
    write().with_context(|| format!("cannot write in {}", share.display()))
}
