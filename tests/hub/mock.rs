//! A Hub on loopback with one repository, which misbehaves on request.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, thread};

use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

pub const TOKEN: &str = "hf_test";
/// Entries in a page of the file list.
const PAGE: usize = 4;

pub type Files = BTreeMap<String, Vec<u8>>;

pub fn fixture(name: &str) -> Files {
    let entries = fs::read_dir(format!("tests/fixtures/{name}")).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect()
}

/// What happens to one request for a file.
#[derive(Clone, Copy)]
pub enum Fault {
    /// The connection closes after this many bytes of the body.
    Cut(usize),
    /// It stays open and silent after this many.
    Stall(usize),
    /// A short error page comes with this status.
    Page(u16),
    FlipBit,
    IgnoreRange,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub start: usize,
    pub authorised: bool,
}

#[derive(Default)]
pub struct State {
    pub repos: Vec<&'static str>,
    /// Oldest first. The last is `main`.
    pub commits: Vec<Files>,
    /// Repository names whose `main` is an earlier commit.
    pub mains: HashMap<&'static str, usize>,
    pub faults: HashMap<&'static str, VecDeque<Fault>>,
    pub gated: bool,
    pub lists_only_main: bool,
    /// Fields that replace the true ones in a file's entry in the list.
    pub listed: HashMap<&'static str, Value>,
    pub log: Vec<Request>,
}

pub struct Hub {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn start(repo: &'static str, files: Files) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::new(Mutex::new(State { repos: vec![repo], commits: vec![files], ..State::default() }));
        let hub = Self { port, state: state.clone() };
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                thread::spawn(move || serve(stream, &state, port));
            }
        });
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn fail(&self, file: &'static str, faults: &[Fault]) {
        self.state().faults.insert(file, faults.iter().copied().collect());
    }

    /// Where each transfer of a large file has started.
    pub fn starts(&self, file: &str) -> Vec<usize> {
        let wanted = |request: &&Request| request.path.starts_with("/cdn/") && request.path.ends_with(file);
        self.state().log.iter().filter(wanted).map(|request| request.start).collect()
    }
}

pub fn commit_id(index: usize) -> String {
    format!("{:040x}", 0xc0 + index)
}

pub fn hash(name: &str, bytes: &[u8]) -> String {
    if is_large(name) {
        format!("{:x}", Sha256::digest(bytes))
    } else {
        format!("{:x}", Sha1::new().chain_update(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize())
    }
}

fn is_large(name: &str) -> bool {
    name.ends_with(".safetensors")
}

struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    fault: Option<Fault>,
}

fn reply(status: u16, headers: &str, body: impl Into<Vec<u8>>) -> Reply {
    Reply { status, headers: headers.into(), body: body.into(), fault: None }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>, port: u16) -> Option<()> {
    let lines: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    let request = Request {
        path: lines.first()?.split(' ').nth(1)?.into(),
        start: header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
        authorised: header("authorization: Bearer ") == Some(TOKEN),
    };
    let Reply { status, headers, body, fault } = state.lock().unwrap().answer(&request, port);
    let len = body.len();
    write!(stream, "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {len}\r\n{headers}\r\n").ok()?;
    let sent = if let Some(Fault::Cut(sent) | Fault::Stall(sent)) = fault { sent } else { len };
    stream.write_all(&body[..sent]).ok()?;
    if let Some(Fault::Stall(_)) = fault {
        stream.read_to_end(&mut Vec::new()).ok()?;
    }
    Some(())
}

impl State {
    fn answer(&mut self, request: &Request, port: u16) -> Reply {
        self.log.push(request.clone());
        let (path, page) = request.path.split_once("?cursor=").unwrap_or((&request.path, "0"));
        let known = |owner, name| self.repos.contains(&format!("{owner}/{name}").as_str());
        let redirect = |to: String| reply(302, &format!("location: {to}\r\n"), "");
        match path.split('/').skip(1).collect::<Vec<_>>()[..] {
            ["api", "models", owner, name, "revision", revision] if known(owner, name) => {
                match self.mains.get(name).copied().or(self.find(revision)) {
                    Some(index) => reply(200, "", json!({ "sha": commit_id(index) }).to_string()),
                    None => reply(404, "x-error-code: RevisionNotFound\r\n", ""),
                }
            }
            ["api", "models", _, _, "tree", commit] if self.lists_only_main && commit != "main" => reply(404, "", ""),
            ["api", "models", _, _, "tree", commit] => self.list(commit, page.parse().unwrap(), port),
            [_, _, "resolve", ..] if self.gated && !request.authorised => reply(401, "x-error-code: GatedRepo\r\n", ""),
            // The CDN is this server under another name, and takes two hops.
            [_, _, "resolve", commit, file] if is_large(file) => {
                redirect(format!("http://localhost:{port}/edge/{commit}/{file}"))
            }
            ["edge", commit, file] => redirect(format!("/cdn/{commit}/{file}")),
            [_, _, "resolve", commit, file] | ["cdn", commit, file] => self.send(commit, file, request.start),
            _ => reply(401, "x-error-message: Invalid username or password.\r\n", ""),
        }
    }

    fn find(&self, revision: &str) -> Option<usize> {
        match revision {
            "main" => Some(self.commits.len() - 1),
            "refs%2Fpr%2F1" => Some(0),
            _ => (0..self.commits.len()).find(|&index| commit_id(index) == revision),
        }
    }

    fn list(&self, commit: &str, page: usize, port: u16) -> Reply {
        let files = &self.commits[self.find(commit).unwrap()];
        let entries = files.iter().skip(page * PAGE).take(PAGE).map(|(name, bytes)| {
            let mut entry = json!({ "type": "file", "path": name, "size": bytes.len(), "oid": hash("", bytes) });
            if is_large(name) {
                entry["lfs"] = json!({ "oid": hash(name, bytes) });
            }
            for (key, value) in self.listed.get(name.as_str()).and_then(Value::as_object).into_iter().flatten() {
                entry[key] = value.clone();
            }
            entry
        });
        let next = format!("link: <http://localhost:{port}/elsewhere?cursor={}>; rel=\"next\"\r\n", page + 1);
        reply(200, if (page + 1) * PAGE < files.len() { &next } else { "" }, Value::from_iter(entries).to_string())
    }

    fn send(&mut self, commit: &str, file: &str, mut start: usize) -> Reply {
        let mut bytes = self.commits[self.find(commit).unwrap()][file].clone();
        let fault = self.faults.get_mut(file).and_then(VecDeque::pop_front);
        match fault {
            Some(Fault::Page(status)) => return reply(status, "", "Come back later"),
            Some(Fault::FlipBit) => bytes[start] ^= 1,
            Some(Fault::IgnoreRange) => start = 0,
            _ => {}
        }
        let range = format!("content-range: bytes {start}-{}/{}\r\n", bytes.len() - 1, bytes.len());
        Reply { fault, ..if start > 0 { reply(206, &range, &bytes[start..]) } else { reply(200, "", bytes) } }
    }
}
