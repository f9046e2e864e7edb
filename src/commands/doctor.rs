//! Says what this host can do. It starts no sandbox and changes nothing.

use std::net::{TcpListener, ToSocketAddrs};
use std::process::ExitCode;

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{AccessFlags, access};
use wakegate_backends::docker::{Docker, Report};
use wakegate_backends::memory::{self, NoSwap};

use super::say;
use crate::config::{BackendName, Config, Loaded};
use crate::data_dir::CA_CERTIFICATE;
use crate::server::{docker_options, own_certificate};

/// Enough for the default number of held requests of one sandbox, each with its connection to the app.
const COMFORTABLE_OPEN_FILES: u64 = 16_384;

enum Finding {
    Good(String),
    /// `serve` works, but could do more. The text has the remedy.
    Note(String),
    /// `serve` would not start with these settings.
    Fault(String),
}

use Finding::{Fault, Good, Note};

pub(crate) async fn doctor(loaded: &Loaded) -> Result<ExitCode> {
    let config = &loaded.config;
    let mut findings =
        vec![("data folder", data_folder(config)), ("certificate", certificate(loaded)), ("DNS", dns(config))];
    findings.extend(listeners(config));
    findings.extend([("open files", open_files()?), ("swap", swap()), ("process", process(config))]);
    findings.push(match wakegate_sources::check_git().await {
        Ok(()) => ("git", Good("repositories can be cloned".to_owned())),
        Err(error) => ("git", Note(format!("{error} to seed a sandbox from a repository"))),
    });
    match Docker::report_on(docker_options(config, "")).await {
        Ok(report) => findings.extend(docker(config, &report)),
        Err(error) => findings.push(("docker", Note(format!("{error}. `demo` and `run -- CMD` work without it")))),
    }

    for (subject, finding) in &findings {
        let (mark, text) = match finding {
            Good(text) => ("ok", text),
            Note(text) => ("note", text),
            Fault(text) => ("FAULT", text),
        };
        say!("{mark:<6}{subject:<16}{text}");
    }
    Ok(if findings.iter().any(|(_, finding)| matches!(finding, Fault(_))) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

fn data_folder(config: &Config) -> Finding {
    let path = std::path::absolute(&config.data_dir).unwrap_or_default();
    match path.ancestors().find(|folder| folder.exists()) {
        Some(folder) if folder.is_dir() && access(folder, AccessFlags::W_OK).is_ok() => {
            Good(format!("{} can be written", path.display()))
        }
        _ => Fault(format!("{} cannot be written. Set `data_dir` to a folder of this user's", path.display())),
    }
}

fn certificate(loaded: &Loaded) -> Finding {
    match own_certificate(loaded) {
        Ok(Some(_)) => Good(format!("yours covers *.{}", loaded.config.domain)),
        Ok(None) => Good(format!(
            "from the local CA. Visitors must trust {}",
            loaded.config.data_dir.join(CA_CERTIFICATE).display()
        )),
        Err(error) => Fault(error.to_string()),
    }
}

fn dns(config: &Config) -> Finding {
    let domain = &config.domain;
    if domain.as_str().ends_with(".localhost") {
        return Good(format!("*.{domain} is this machine, for browsers and curl. Set `domain` to share links"));
    }
    // Reserved by RFC 6761, so no name server is asked.
    let reserved = [".test", ".example", ".invalid"].iter().any(|suffix| domain.as_str().ends_with(suffix));
    let found = (!reserved).then(|| (format!("doctor.{domain}"), 0).to_socket_addrs().ok()?.next()).flatten();
    match found {
        Some(address) => Good(format!("*.{domain} resolves to {}", address.ip())),
        None => Note(format!("*.{domain} is not in public DNS. Point a wildcard address record at this machine")),
    }
}

fn listeners(config: &Config) -> impl Iterator<Item = (&'static str, Finding)> {
    let all = [
        ("gateway.https", Some(config.gateway.https)),
        ("gateway.http", config.gateway.http),
        ("api.listen", Some(config.api.listen)),
    ];
    all.into_iter().filter_map(|(key, address)| {
        let address = address?.0;
        let finding = match TcpListener::bind(address) {
            Ok(_) => Good(format!("{address} is free")),
            Err(error) => match error.kind() {
                std::io::ErrorKind::AddrInUse => {
                    Note(format!("{address} is in use, by a running Wakegate or by something else"))
                }
                std::io::ErrorKind::PermissionDenied => Fault(format!("{address} needs root or CAP_NET_BIND_SERVICE")),
                _ => Fault(format!("cannot listen on {address}: {error}")),
            },
        };
        Some((key, finding))
    })
}

fn open_files() -> Result<Finding> {
    Ok(match getrlimit(Resource::RLIMIT_NOFILE)?.1 {
        limit @ COMFORTABLE_OPEN_FILES.. => Good(format!("up to {limit}")),
        limit => {
            Note(format!("only {limit}, and each visitor takes two. Raise the hard limit (LimitNOFILE= under systemd)"))
        }
    })
}

fn swap() -> Finding {
    let lack = match memory::free_swap() {
        Ok(bytes) => return Good(format!("{} MiB are free, for sleeping containers' memory", bytes >> 20)),
        Err(lack) => lack,
    };
    let remedy = match lack {
        NoSwap::Unwanted => "sysctl vm.swappiness=10",
        NoSwap::Absent | NoSwap::Full => {
            "f=/wakegate.swap; fallocate -l 8G $f && chmod 600 $f && mkswap $f && swapon $f"
        }
    };
    Note(format!(
        "{lack}, so a sleeper holds its memory until it is stopped, and must then boot. With swap, a container gives up \
         most of it and still wakes in milliseconds. Its secrets go there too, so prefer an encrypted disk. As root: \
         {remedy}"
    ))
}

fn process(config: &Config) -> Finding {
    Good(match config.backends.process.enabled {
        true => "offered by `serve`: commands run on this host, with no isolation".to_owned(),
        false => "for `demo` and `run` only. A [backends.process] section offers it through the API".to_owned(),
    })
}

fn docker(config: &Config, report: &Report) -> [(&'static str, Finding); 5] {
    let either = |good: bool, yes: &str, no: &str| if good { Good(yes.to_owned()) } else { Note(no.to_owned()) };
    let (image, wants_limit) = (&config.backends.docker.image, config.backends.docker.pids_limit.0 > 0);
    let pids = match (report.limits_pids, wants_limit) {
        (false, true) if config.backends.default == BackendName::Docker => Fault(Docker::NO_PIDS_LIMIT.to_owned()),
        (false, true) => Note(Docker::NO_PIDS_LIMIT.to_owned()),
        (_, wanted) => either(wanted, "the number of processes is limited", "the limit on processes is waived"),
    };
    [
        ("docker", Good(format!("engine {}", report.version))),
        (
            "docker image",
            either(
                report.has_default_image,
                &format!("{image} is here"),
                &format!("{image} will be pulled by the first sandbox that needs it"),
            ),
        ),
        ("docker limits", pids),
        (
            "docker wake",
            either(
                report.freezes_directly,
                "through the cgroup freezer",
                "through the engine's pause, which is slower, and with no `paged_out`. Run as root to use cgroups",
            ),
        ),
        (
            "docker traffic",
            either(
                report.dials_directly,
                "straight into each container",
                "through each container's agent, an extra hop. Run as root to go straight in",
            ),
        ),
    ]
}
