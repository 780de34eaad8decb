//! The `looplens` command.

mod commands;
mod options;
mod progress;
mod report;
mod server;
mod terminal;

use std::{io::ErrorKind, process::ExitCode};

use clap::{Parser, Subcommand};
use commands::{
    bench, budget, capture, check, export, generate, grade, import, lens, probe, serve, study,
    submit,
};

/// A workbench for looped language models
#[derive(Parser)]
#[command(name = "looplens", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON alone on standard output
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run a small study, and watch it fill in a browser
    Demo(study::Demo),
    /// Run or resume a study file or a preset
    Run(study::RunStudy),
    /// Run a study on Slurm, in shards
    Submit(submit::Submit),
    /// Print a commented study file
    Init(study::Init),
    /// Generate text, steered if you like
    Generate(generate::Generate),
    /// Record the activations of some text
    Capture(capture::Capture),
    /// Show the storage that each tier of activations takes
    Budget(budget::Budget),
    /// Grade saved replies
    Grade(grade::GradeReplies),
    /// Train the loop probe and its controls on an array of activations
    Probe(probe::Probe),
    /// Show what each loop predicts for a prompt
    Lens(lens::Lens),
    /// Turn the files of mild-rgb's study of Ouro into a run
    Import(import::Import),
    /// Serve the viewer for some runs, and with --model the playground and the API
    Serve(serve::Serve),
    /// Make a static site of a run, for any host
    Export(export::Export),
    /// Name the devices found, and compare the chosen one with the CPU
    Check(check::Check),
    /// Measure speed on this machine, beside its memory bandwidth
    Bench(bench::Bench),
}

fn main() -> ExitCode {
    // Without this variable, Mesa prints errors about a display that nothing here needs.
    if cfg!(target_os = "linux") && std::env::var_os("XDG_RUNTIME_DIR").is_none() {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var("XDG_RUNTIME_DIR", std::env::temp_dir()) };
    }
    #[cfg(unix)]
    if let Some(toolkit) = engine::toolkit_from_wheels() {
        // SAFETY: as above.
        unsafe { std::env::set_var("CUDA_PATH", toolkit) };
    }
    let Cli { command, json } = Cli::parse();
    let result = match command {
        Command::Demo(command) => command.run(json),
        Command::Run(command) => command.run(json),
        Command::Submit(command) => command.run(json),
        Command::Init(command) => command.run(json),
        Command::Generate(command) => command.run(json),
        Command::Capture(command) => command.run(json),
        Command::Budget(command) => command.run(json),
        Command::Grade(command) => command.run(json),
        Command::Probe(command) => command.run(json),
        Command::Lens(command) => command.run(json),
        Command::Import(command) => command.run(json),
        Command::Serve(command) => command.run(json),
        Command::Export(command) => command.run(json),
        Command::Check(command) => command.run(json),
        Command::Bench(command) => command.run(json),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has all that it wants, as with `| head`.
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|e| e.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {}", terminal::harmless(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}
