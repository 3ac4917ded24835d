//! Requests to the Hub, and what its refusals mean.
//!
//! These go through ureq. The client of hf-hub 0.5 trusts only its built-in roots, has no timeouts, does not notice a
//! server that ignores `Range`, and gives a file its final name unchecked.

use std::io::Read;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::repo::{RepoId, is_commit};
use super::settings::Settings;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
/// Few, so that a machine with no network hears so at once.
const API_ATTEMPTS: u32 = 3;
const MAX_PAGES: usize = 100;

/// An entry at the top of a repository.
#[derive(Clone, Debug, Deserialize)]
pub struct RemoteFile {
    #[serde(rename = "path")]
    pub name: String,
    #[serde(default)]
    pub size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<Lfs>,
}

#[derive(Clone, Debug, Deserialize)]
struct Lfs {
    oid: String,
}

impl RemoteFile {
    /// The SHA-256 of a large file, or git's SHA-1 of a small one. A gated repository may mask it.
    pub fn hash(&self) -> &str {
        self.lfs.as_ref().map_or(&self.oid, |lfs| &lfs.oid)
    }
}

/// A failure that another attempt may not meet.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Transient(pub String);

/// Waits before another attempt, or gives the error back if there should be none.
pub fn back_off(error: Error, failures: u32, attempts: u32) -> Result<()> {
    if !error.is::<Transient>() || failures >= attempts {
        return Err(error);
    }
    thread::sleep(Duration::from_millis(125 << failures));
    Ok(())
}

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    repo: RepoId,
}

impl Client {
    pub fn new(settings: &Settings, repo: &RepoId) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("tensorfold/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            // Large files redirect to a CDN, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_per_read(Some(settings.timeout))
            .build();
        Self {
            agent: config.into(),
            endpoint: settings.endpoint.clone(),
            token: settings.token.clone(),
            repo: repo.clone(),
        }
    }

    /// The commit that the revision names now.
    pub fn commit(&self) -> Result<String> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let revision = utf8_percent_encode(self.repo.revision(), ESCAPED);
        let (Revision { sha }, _) = self.api(&format!("revision/{revision}"))?;
        ensure!(is_commit(&sha), "the Hub names the commit {sha:?}, which is not a commit id");
        Ok(sha)
    }

    pub fn files(&self, commit: &str) -> Result<Vec<RemoteFile>> {
        let revision = utf8_percent_encode(self.repo.revision(), ESCAPED).to_string();
        self.list(commit).or_else(|error| {
            // Some mirrors list only branches. Such a list is the commit's if the branch has not moved since.
            let by_branch = (!error.is::<Transient>() && revision != commit).then(|| self.list(&revision).ok());
            by_branch.flatten().filter(|_| self.commit().is_ok_and(|latest| latest == commit)).ok_or(error)
        })
    }

    fn list(&self, revision: &str) -> Result<Vec<RemoteFile>> {
        let (mut files, mut query) = (Vec::new(), String::new());
        for _ in 0..MAX_PAGES {
            let (page, next): (Vec<RemoteFile>, _) = self.api(&format!("tree/{revision}{query}"))?;
            files.extend(page);
            match next {
                Some(next) => query = next,
                None => return Ok(files),
            }
        }
        Err(anyhow!("the repository's list of files is over {MAX_PAGES} pages long"))
    }

    /// Asks for a file from byte `start` on. Returns the body and where it starts: zero if the server cannot resume.
    pub fn open(&self, commit: &str, file: &RemoteFile, start: u64) -> Result<(impl Read + use<>, u64)> {
        let name = utf8_percent_encode(&file.name, ESCAPED);
        let response = self.get(&format!("{}/resolve/{commit}/{name}", self.repo.id()), start)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT {
            let range = header(&response, "content-range").unwrap_or_default();
            ensure!(
                range.starts_with(&format!("bytes {start}-")) && range.ends_with(&format!("/{}", file.size)),
                "the server sent the range {range:?} when asked to resume at byte {start} of {}",
                file.size
            );
            start
        } else {
            // This is how an error page that calls itself a success is kept from replacing a partial download.
            let length = response.body().content_length().unwrap_or(file.size);
            ensure!(length == file.size, "the server sent {length} bytes for a file of {}", file.size);
            0
        };
        Ok((response.into_body().into_reader().take(file.size - start), start))
    }

    /// A JSON answer, with the query of its next page. The rest of that link is not trusted with the token.
    fn api<T: DeserializeOwned>(&self, path: &str) -> Result<(T, Option<String>)> {
        let attempt = || {
            let mut response = self.get(&format!("api/models/{}/{path}", self.repo.id()), 0)?;
            let next = header(&response, "link").and_then(|links| {
                let (link, _) = links.split(',').find(|link| link.contains("rel=\"next\""))?.split_once('>')?;
                Some(link[link.find('?')?..].to_owned())
            });
            let body = response.body_mut().read_to_vec().map_err(|error| self.unreachable(&error))?;
            let answer = serde_json::from_slice(&body);
            Ok((answer.with_context(|| format!("{} does not answer like the Hub", self.host()))?, next))
        };
        let mut failures = 0;
        loop {
            match attempt() {
                Ok(answer) => return Ok(answer),
                Err(error) => {
                    failures += 1;
                    back_off(error, failures, API_ATTEMPTS)?;
                }
            }
        }
    }

    fn get(&self, path: &str, start: u64) -> Result<Response<Body>> {
        let mut request = self.agent.get(format!("{}/{path}", self.endpoint));
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let response = request.call().map_err(|error| self.unreachable(&error))?;
        match response.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(response),
            _ => Err(self.refusal(response)),
        }
    }

    fn unreachable(&self, error: &ureq::Error) -> Error {
        Transient(format!("cannot reach {}: {error}", self.host())).into()
    }

    fn refusal(&self, response: Response<Body>) -> Error {
        let status = response.status();
        let code = header(&response, "x-error-code").map(str::to_owned);
        let answer = format!("{} answered {status}{}", self.host(), server_message(response));
        let access = match self.token {
            Some(_) => "the token in use (HF_TOKEN, or the token file) must be valid and have access to it",
            None => "set HF_TOKEN to a token that has access to it",
        };
        let (id, revision) = (self.repo.id(), self.repo.revision());
        match (code.as_deref(), status.as_u16()) {
            (Some("GatedRepo"), _) => {
                anyhow!("the repository is gated: accept its terms at https://huggingface.co/{id}, and {access}")
            }
            (Some("RevisionNotFound"), _) => anyhow!("the repository has no branch, tag or commit {revision}"),
            // The Hub does not tell a missing repository from a private one.
            (Some("RepoNotFound"), _) | (None, 401 | 404) => {
                anyhow!("{} was not found ({answer}). Check the spelling; if it is private, {access}", self.repo)
            }
            (_, 408 | 429 | 500..) => Transient(answer).into(),
            _ => anyhow!(answer),
        }
    }

    /// For messages, so without any password that the endpoint holds.
    fn host(&self) -> &str {
        let authority = self.endpoint.split('/').nth(2).unwrap_or_default();
        authority.rsplit('@').next().unwrap_or_default()
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The start of the server's own explanation, quoted, unless it is a web page.
fn server_message(response: Response<Body>) -> String {
    let mut bytes = header(&response, "x-error-message").unwrap_or_default().as_bytes().to_vec();
    if bytes.is_empty() && response.into_body().into_reader().take(200).read_to_end(&mut bytes).is_err() {
        return String::new();
    }
    match String::from_utf8_lossy(&bytes).trim() {
        text if text.is_empty() || text.starts_with('<') => String::new(),
        text => format!(": {text:?}"),
    }
}
