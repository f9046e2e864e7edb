//! Builds the agent as a static program, for this crate to embed.
//!
//! Cargo cannot give one member of a workspace its own link flags, so this runs a second Cargo.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    let (target, out) = (env::var("TARGET")?, PathBuf::from(env::var("OUT_DIR")?));
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--locked", "--profile", "agent", "--package", "wakegate-agent", "--bin", "wakegate-agent"])
        // With an explicit target, the flag below spares procedural macros, which cannot be static.
        .args(["--target", &target, "--target-dir"])
        .arg(&out)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env("CARGO_BUILD_BUILD_DIR", &out)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("cannot build the static agent. It needs the static C library (on Fedora, glibc-static)".into());
    }
    println!("cargo::rustc-env=WAKEGATE_AGENT_PROGRAM={}", out.join(target).join("agent/wakegate-agent").display());
    for input in ["../agent/src", "../agent/Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    Ok(())
}
