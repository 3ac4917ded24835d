//! A blocking client for OpenAI-compatible servers, for `verify`, `bench` and `run`.

use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::sync::Barrier;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

/// Each stream is a thread and a connection.
pub const MAX_STREAMS: usize = 1024;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Bounds what a server that never stops can make this process hold.
const MAX_REPLY_BYTES: u64 = 256 << 20;

pub fn is_url(target: &str) -> bool {
    target.starts_with("http://") || target.starts_with("https://")
}

pub struct Client {
    agent: Agent,
    /// Ends in `/v1`.
    base: String,
    api_key: Option<String>,
}

/// The first model that a server lists.
pub struct Listed {
    pub id: String,
    pub context: Option<usize>,
}

/// An answer with an error status.
#[derive(Debug, thiserror::Error)]
#[error("{url} answered {status}: {message}")]
pub struct Refused {
    url: String,
    status: u16,
    message: String,
    pub code: Option<String>,
}

impl Client {
    /// `url` may end in `/v1` or not.
    pub fn new(url: &str, api_key: Option<&str>) -> Result<Self> {
        let uri: Uri = url.parse().with_context(|| format!("{url} is not a valid URL"))?;
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let mut config = Agent::config_builder()
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            // Some servers close a connection after a stream without saying so.
            .max_idle_connections(0)
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build());
        if host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified()) {
            config = config.proxy(None);
        }
        let base = format!("{}/v1", url.trim_end_matches('/').trim_end_matches("/v1"));
        Ok(Self { agent: config.build().into(), base, api_key: api_key.map(str::to_owned) })
    }

    pub fn model(&self) -> Result<Listed> {
        let url = format!("{}/models", self.base);
        let list = json(accepted(&url, self.authorised(self.agent.get(&url)).call())?)?;
        let model = &list["data"][0];
        let id = model["id"].as_str().with_context(|| format!("{url} lists no model"))?;
        let context = model["context_length"].as_u64().or(model["max_model_len"].as_u64());
        Ok(Listed { id: id.into(), context: context.map(|context| context as usize) })
    }

    pub fn post(&self, route: &str, request: &Value) -> Result<Value> {
        json(self.send(route, request)?)
    }

    /// Gives `on_chunk` each event of a streamed reply as it arrives. Its error hangs up.
    pub fn stream(&self, route: &str, request: &Value, mut on_chunk: impl FnMut(Value) -> Result<()>) -> Result<()> {
        let body = self.send(route, request)?.into_with_config().limit(MAX_REPLY_BYTES).reader();
        let mut finished = false;
        for line in BufReader::new(body).lines() {
            let line = line.context("the stream broke off")?;
            let Some(data) = line.strip_prefix("data:").map(str::trim) else { continue };
            if data == "[DONE]" {
                return Ok(());
            }
            let chunk: Value = serde_json::from_str(data).context("the stream has an event that is not JSON")?;
            if !chunk["error"].is_null() {
                bail!("the server failed during the reply: {}", chunk["error"]);
            }
            finished |= chunk["choices"][0]["finish_reason"].is_string();
            on_chunk(chunk)?;
        }
        ensure!(finished, "the stream ended before the reply did");
        Ok(())
    }

    fn send(&self, route: &str, request: &Value) -> Result<Body> {
        let url = format!("{}/{route}", self.base);
        accepted(&url, self.authorised(self.agent.post(&url)).send_json(request))
    }

    fn authorised<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.api_key {
            Some(key) => request.header("Authorization", format!("Bearer {key}")),
            None => request,
        }
    }
}

fn accepted(url: &str, response: Result<Response<Body>, ureq::Error>) -> Result<Body> {
    let (head, mut body) = response.with_context(|| format!("cannot reach {url}"))?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let text = body.read_to_string().unwrap_or_default();
    let reply: Value = serde_json::from_str(&text).unwrap_or_default();
    let message = reply["error"]["message"].as_str().unwrap_or(&text).chars().take(500);
    Err(Refused {
        url: url.into(),
        status: head.status.as_u16(),
        message: message.map(|character| if character.is_control() { ' ' } else { character }).collect(),
        code: reply["error"]["code"].as_str().map(str::to_owned),
    }
    .into())
}

fn json(body: Body) -> Result<Value> {
    body.into_with_config().limit(MAX_REPLY_BYTES).read_json().context("the server's reply is not JSON")
}

/// Runs `request` for each of `streams` indices, all starting together.
pub fn at_once<T: Send>(streams: usize, request: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    let start = Barrier::new(streams);
    let run = &|stream| {
        start.wait();
        request(stream)
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..streams).map(|stream| scope.spawn(move || run(stream))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
