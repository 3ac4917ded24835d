//! `--vision-urls`: images from the public web, and from nowhere that only the server can reach.

use std::io::{ErrorKind, Read};
use std::net::IpAddr;
use std::time::Duration;

use ureq::config::Config;
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};
use ureq::{Agent, Error};

const MOST_BYTES: u64 = 20 << 20;
pub const PATIENCE: Duration = Duration::from_secs(10);
const MOST_REDIRECTS: u32 = 4;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FetchError {
    #[error("only https URLs of public hosts are fetched")]
    Forbidden,
    #[error("its file is over {} MiB", MOST_BYTES >> 20)]
    TooLarge,
    #[error("its host took too long")]
    Slow,
    #[error("it could not be fetched: {0:.200}")]
    Failed(String),
}

pub struct Fetcher(Agent);

/// Every connection is made to the very addresses that were checked, a redirect's too.
#[derive(Debug)]
struct Checked(fn(IpAddr) -> bool);

impl Resolver for Checked {
    fn resolve(&self, uri: &Uri, config: &Config, timeout: NextTimeout) -> Result<ResolvedSocketAddrs, Error> {
        let addresses = DefaultResolver::default().resolve(uri, config, timeout)?;
        // A name that does not exist is refused alike, so that the answer tells nothing of the server's network.
        if addresses.iter().all(|address| self.0(address.ip())) { Ok(addresses) } else { Err(Error::HostNotFound) }
    }
}

impl Fetcher {
    pub fn public() -> Self {
        Self::new(true, is_public, PATIENCE)
    }

    fn new(https_only: bool, allows: fn(IpAddr) -> bool, patience: Duration) -> Self {
        // A proxy would look the host up itself, unchecked.
        let config = Agent::config_builder()
            .proxy(None)
            .https_only(https_only)
            .max_redirects(MOST_REDIRECTS)
            .timeout_global(Some(patience))
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("tensorfold/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity");
        Self(Agent::with_parts(config.build(), DefaultConnector::new(), Checked(allows)))
    }

    pub fn get(&self, url: &str) -> Result<Vec<u8>, FetchError> {
        let (body, mut bytes) = (self.0.get(url).call()?.into_body(), Vec::new());
        let read = body.into_reader().take(MOST_BYTES + 1).read_to_end(&mut bytes).map_err(Error::from)?;
        if read as u64 > MOST_BYTES { Err(FetchError::TooLarge) } else { Ok(bytes) }
    }
}

impl From<Error> for FetchError {
    fn from(error: Error) -> Self {
        match error {
            Error::HostNotFound | Error::RequireHttpsOnly(_) | Error::BadUri(_) | Error::Http(_) => Self::Forbidden,
            Error::Io(error) if error.kind() == ErrorKind::TimedOut => Self::Slow,
            Error::Io(error) if error.to_string().contains("lookup address") => Self::Forbidden,
            Error::Timeout(_) => Self::Slow,
            other => Self::Failed(other.to_string()),
        }
    }
}

fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => !matches!(
            address.octets(),
            [0 | 10 | 127 | 224.., ..]
                | [100, 64..=127, ..]
                | [169, 254, ..]
                | [172, 16..=31, ..]
                | [192, 168, ..]
                | [192, 0, 0 | 2, _]
                | [192, 88, 99, _]
                | [198, 18 | 19, ..]
                | [198, 51, 100, _]
                | [203, 0, 113, _]
        ),
        // Global unicast, but for the blocks of tunnels and documentation.
        IpAddr::V6(address) => match address.segments() {
            [0x2001, ..0x200 | 0xdb8, ..] | [0x2002 | 0x3fff, ..] => false,
            [first, ..] => (0x2000..0x4000).contains(&first),
        },
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::{Ipv4Addr, TcpListener};
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    use super::*;

    /// Answers one request on loopback with these bytes, and then keeps the connection until the client leaves.
    fn mock(answer: Vec<u8>) -> String {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let url = format!("http://{}/a.png", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let (mut socket, _) = listener.accept().unwrap();
            BufReader::new(&socket).lines().map_while(Result::ok).find(String::is_empty);
            _ = socket.write_all(&answer).and_then(|()| socket.read(&mut [0]));
        });
        url
    }

    fn file(len: usize, sent: usize) -> String {
        mock([format!("HTTP/1.1 200 OK\r\nContent-Length: {len}\r\n\r\n").into_bytes(), vec![7; sent]].concat())
    }

    fn redirect(to: &str) -> String {
        mock(format!("HTTP/1.1 302 Found\r\nLocation: {to}\r\nContent-Length: 0\r\n\r\n").into_bytes())
    }

    /// It takes the mocks' address for the public web.
    fn trusting(patience: Duration) -> Fetcher {
        Fetcher::new(false, |address| address == Ipv4Addr::LOCALHOST, patience)
    }

    #[test]
    fn no_connection_is_made_to_a_private_address_even_after_a_redirect() {
        let private = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = private.local_addr().unwrap().port();
        for host in ["https://127.0.0.1", "https://localhost", "https://[::ffff:127.0.0.1]", "http://127.0.0.1"] {
            assert_eq!(Fetcher::public().get(&format!("{host}:{port}/")), Err(FetchError::Forbidden), "{host}");
        }
        private.set_nonblocking(true).unwrap();
        assert!(private.accept().is_err());

        // Only its first look-up passes for public.
        static FIRST: AtomicBool = AtomicBool::new(true);
        let once = Fetcher::new(false, |_| FIRST.swap(false, SeqCst), PATIENCE);
        assert_eq!(once.get(&redirect(&format!("http://127.0.0.1:{port}/"))), Err(FetchError::Forbidden));
        assert!(private.accept().is_err());
        assert_eq!(trusting(PATIENCE).get(&redirect(&file(3, 3))), Ok(vec![7; 3]));
    }

    #[test]
    fn paths_and_other_schemes_are_refused() {
        let own = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/images/colours.png");
        for url in [own.to_owned(), format!("file://{own}"), String::new()] {
            assert_eq!(Fetcher::public().get(&url), Err(FetchError::Forbidden), "{url}");
        }
    }

    #[test]
    fn size_and_time_are_bounded() {
        let most = MOST_BYTES as usize;
        assert_eq!(trusting(PATIENCE).get(&file(2 * most, most + 1)), Err(FetchError::TooLarge));
        assert_eq!(trusting(Duration::from_millis(200)).get(&file(9, 1)), Err(FetchError::Slow));
    }

    #[test]
    fn only_global_addresses_are_public() {
        let public = |address: &str| is_public(address.parse().unwrap());
        assert!(["1.2.3.4", "172.32.0.1", "100.128.0.1", "2606:4700::1", "::ffff:1.2.3.4"].into_iter().all(public));
        let v4 = ["0.0.0.0", "10.1.1.1", "100.64.0.1", "169.254.1.1", "172.31.0.1", "192.168.1.1", "255.255.255.255"];
        let v6 = ["::", "::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "2001::1", "fd00::1", "fe80::1"];
        assert!(!v4.into_iter().chain(v6).any(public));
    }
}
