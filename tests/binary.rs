//! Running the binary on a tiny checkpoint.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

pub const LLAMA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/llama");
pub const SLIDING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/gemma4");
pub const HYBRID: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/qwen3_5");
/// The same on every machine, and light beside the other tests.
pub const SMALL_CPU: [&str; 4] = ["--backend", "cpu", "--threads", "1"];

pub fn tensorfold(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorfold"));
    command
        .args(args)
        .env("HF_HUB_OFFLINE", "1")
        .env("TENSORFOLD_SNAPSHOT_DIR", "none")
        .env_remove("TENSORFOLD_MEMORY_LIMIT_GB")
        .env_remove("TENSORFOLD_SEED_SALT")
        .env_remove("TENSORFOLD_API_KEY");
    command
}

pub fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn error_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

pub fn signal(process: &Child, name: &str) {
    stdout_of(Command::new("sh").args(["-c", &format!("kill -{name} {}", process.id())]));
}

/// Killed on drop.
pub struct Server {
    pub process: Child,
    /// Each start-up line's label and value. The last is the URL.
    pub lines: Vec<(String, String)>,
}

impl Server {
    pub fn start(model: &str, flags: &[&str]) -> Self {
        Self::spawn(tensorfold(&["serve", model]).args(flags))
    }

    pub fn spawn(serve: &mut Command) -> Self {
        let process =
            serve.args(["--port", "0"]).args(SMALL_CPU).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut server = Self { process, lines: Vec::new() };
        for line in BufReader::new(server.process.stdout.take().unwrap()).lines().map(Result::unwrap) {
            let (label, value) = line.split_once(' ').unwrap();
            server.lines.push((label.into(), value.trim().into()));
            if label == "url" {
                return server;
            }
        }
        panic!("the server did not start: {}", server.log());
    }

    pub fn line(&self, label: &str) -> &str {
        &self.lines.iter().find(|line| line.0 == label).unwrap().1
    }

    pub fn complete(&self, mut request: Value) -> Value {
        (request["prompt"], request["ignore_eos"]) = ("a private prompt".into(), true.into());
        let (status, reply) = self.post("completions", "", request);
        assert_eq!(status, 200, "{reply}");
        reply
    }

    pub fn post(&self, route: &str, key: &str, request: Value) -> (u16, Value) {
        let (status, text) = self.send("POST", route, key, request).unwrap();
        (status, serde_json::from_str(&text).unwrap())
    }

    pub fn send(&self, method: &str, route: &str, key: &str, body: Value) -> Result<(u16, String), ureq::Error> {
        let agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent();
        let request = ureq::http::Request::builder().method(method).uri(format!("{}/{route}", self.line("url")));
        let request = request.header("x-api-key", key);
        let mut response =
            if body.is_null() { agent.run(request.body(())?) } else { agent.run(request.body(body.to_string())?) }?;
        Ok((response.status().as_u16(), response.body_mut().read_to_string()?))
    }

    /// Sends text as it is, and reads as far as a line with `awaited`. The connection stays open.
    pub fn exchange(&self, text: &str, awaited: &str) -> TcpStream {
        let address = self.line("url").trim_start_matches("http://").trim_end_matches("/v1");
        let mut socket = TcpStream::connect(address).unwrap();
        socket.write_all(text.as_bytes()).unwrap();
        assert!(BufReader::new(&socket).lines().any(|line| line.unwrap().contains(awaited)));
        socket
    }

    pub fn signal(&self, name: &str) {
        signal(&self.process, name);
    }

    /// Waits for the server to end.
    pub fn log(&mut self) -> String {
        let mut log = String::new();
        self.process.stderr.take().unwrap().read_to_string(&mut log).unwrap();
        log
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

/// The fixture's config with some changes, in a folder of its own. `files` are copied beside it.
pub fn variant(changes: Value, files: bool) -> TempDir {
    let dir = TempDir::new().unwrap();
    for entry in std::fs::read_dir(LLAMA).unwrap().map(Result::unwrap).filter(|_| files) {
        std::fs::copy(entry.path(), dir.path().join(entry.file_name())).unwrap();
    }
    let mut config: Value = serde_json::from_slice(&std::fs::read(format!("{LLAMA}/config.json")).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    std::fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    dir
}

pub fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// A fixture's config with one value changed, and no weights.
pub fn changed(name: &str, pointer: &str, value: Value) -> TempDir {
    let mut config: Value = serde_json::from_slice(&std::fs::read(fixture(name) + "/config.json").unwrap()).unwrap();
    *config.pointer_mut(pointer).unwrap() = value;
    let dir = TempDir::new().unwrap();
    std::fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    dir
}
