//! The web pages that may call the server, and the names that it answers to.
//!
//! A browser names the calling page in `Origin`. A page can also point its own domain at this machine and so become
//! the server's origin (DNS rebinding), but then that domain shows in `Host`.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use axum::http::header::{HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue};

use crate::server::error::ApiError;

/// Desktop programs that are built on a browser send these, and no web page can.
const DESKTOP_SCHEMES: [&str; 5] = ["app", "file", "tauri", "vscode-file", "vscode-webview"];
/// Nobody can register a name under these.
const PRIVATE_DOMAINS: [&str; 6] = [".localhost", ".local", ".localdomain", ".internal", ".lan", ".home.arpa"];

/// Allowed beside loopback and the server's own address.
#[derive(Clone, Default)]
pub struct Origins(Vec<String>);

impl Origins {
    pub fn new(allowed: &[String]) -> Result<Self> {
        let spelled = |origin: &String| {
            let advice = || format!("--allowed-origin {origin} is not `*` or an origin such as https://chat.example");
            if origin == "*" { Ok(origin.clone()) } else { as_browsers_spell(origin).with_context(advice) }
        };
        allowed.iter().map(spelled).collect::<Result<_>>().map(Self)
    }

    /// The request's origin, if it has one that is allowed.
    pub fn allowed<'a>(&self, headers: &'a HeaderMap) -> Option<&'a HeaderValue> {
        // Only at an address, since a name may have been rebound.
        let is_own = |origin: &str| {
            let site =
                origin.strip_prefix("http://").filter(|&site| headers.get(HOST).is_some_and(|host| host == site));
            site.and_then(host_of).is_some_and(|host| host.parse::<IpAddr>().is_ok())
        };
        let is_allowed = |origin: &str| {
            is_local(origin) || is_own(origin) || self.0.iter().any(|allowed| allowed == "*" || allowed == origin)
        };
        headers.get(ORIGIN).filter(|origin| origin.to_str().is_ok_and(is_allowed))
    }

    pub fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let Some(origin) = headers.get(ORIGIN).filter(|_| self.allowed(headers).is_none()) else { return Ok(()) };
        let message = format!("pages from {} may not call this server; --allowed-origin allows one", shown(origin));
        Err(ApiError::forbidden("origin_not_allowed", message))
    }
}

fn as_browsers_spell(origin: &str) -> Option<String> {
    let origin = origin.to_ascii_lowercase();
    let (scheme, site) = origin.trim_end_matches('/').split_once("://")?;
    host_of(site).filter(|host| !host.contains('*'))?;
    let default_port = match scheme {
        "http" => ":80",
        "https" => ":443",
        _ => "",
    };
    Some(format!("{scheme}://{}", site.strip_suffix(default_port).unwrap_or(site)))
}

fn is_local(origin: &str) -> bool {
    let is_loopback = |host: String| {
        host == "localhost" || host.ends_with(".localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    };
    let Some((scheme, site)) = origin.split_once("://") else { return false };
    DESKTOP_SCHEMES.contains(&scheme) || host_of(site).is_some_and(is_loopback)
}

/// Allowed beside addresses and private names. A `*` at either end of one stands for any text.
#[derive(Clone, Default)]
pub struct Hosts(Vec<String>);

impl Hosts {
    pub fn new(allowed: &[String]) -> Result<Self> {
        let pattern = |name: &String| {
            let host = host_of(name).unwrap_or_default();
            ensure!(
                host == "*" || !(host.is_empty() || host.trim_start_matches("*.").contains('*')),
                "--allowed-host {name} is not `*` or a name such as llm.example or *.example"
            );
            Ok(host)
        };
        allowed.iter().map(pattern).collect::<Result<_>>().map(Self)
    }

    /// Adds the name that the server was told to listen on, and the machine's. Where the server listens to a
    /// `network`, the machine's name counts in any domain, as a company's or a VPN's DNS gives it.
    pub fn with_own_names(mut self, bound: &str, machine: Option<&str>, network: bool) -> Self {
        let machine = machine.and_then(host_of);
        let first_label = machine.as_ref().and_then(|name| name.split('.').next());
        self.0.extend(first_label.filter(|&label| network && label != "localhost").map(|label| format!("{label}.*")));
        self.0.extend(machine.into_iter().chain(host_of(bound)));
        self
    }

    pub fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let is_allowed = |host: &HeaderValue| host.to_str().ok().and_then(host_of).is_some_and(|host| self.has(&host));
        let Some(host) = headers.get(HOST).filter(|host| !is_allowed(host)) else { return Ok(()) };
        let message = format!("this server does not answer to the name {}; --allowed-host allows one", shown(host));
        Err(ApiError::forbidden("host_not_allowed", message))
    }

    fn has(&self, host: &str) -> bool {
        let matches = |pattern: &String| match pattern.split_once('*') {
            Some((start, end)) => host.starts_with(start) && host.ends_with(end),
            None => host == pattern,
        };
        !host.contains('.')
            || host.parse::<IpAddr>().is_ok()
            || PRIVATE_DOMAINS.iter().any(|domain| host.ends_with(domain))
            || self.0.iter().any(matches)
    }
}

/// The host of `host[:port]`, in lower case and without brackets or a final dot.
fn host_of(site: &str) -> Option<String> {
    let authority: Authority = site.parse().ok().filter(|_| !site.contains('@'))?;
    Some(authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase())
}

fn shown(header: &HeaderValue) -> String {
    format!("{:.256}", String::from_utf8_lossy(header.as_bytes()))
}
