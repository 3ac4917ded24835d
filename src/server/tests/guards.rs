//! Keys, origins and hosts, and the metrics that count what they let in.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use super::*;

const BODY: &str = r#"{"prompt": "y"}"#;

fn guarded(access: Access) -> Server {
    Server::start(Served { access, ..reciting() })
}

fn keyed() -> Access {
    Access { keys: Arc::new(Keys::new(&["one".into()], " two, three,", None).unwrap()), ..Access::default() }
}

fn status(server: &Server, headers: &[(&str, &str)]) -> u16 {
    server.request("POST", COMPLETIONS, headers, BODY).status().as_u16()
}

fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|&text| text.into()).collect()
}

#[test]
fn a_key_is_taken_from_either_header_and_nothing_else_passes() {
    let server = guarded(keyed());
    for headers in [
        &[("Authorization", "Bearer one")][..],
        &[("Authorization", "bearer  three")],
        &[("x-api-key", "two")],
        &[("Authorization", "Bearer other"), ("x-api-key", "one")],
        &[("x-api-key", "one"), ("Host", "proxy.example"), ("Origin", "chrome-extension://abc")],
    ] {
        assert_eq!(status(&server, headers), 200, "{headers:?}");
    }
    for headers in [&[][..], &[("Authorization", "Basic one")], &[("x-api-key", "on")], &[("x-api-key", "")]] {
        assert_eq!(status(&server, headers), 401, "{headers:?}");
    }
    for path in ["/v1/models", "/metrics", "/v1/metrics/", "/v1/responses/id", "/health/x", "/absent"] {
        assert_eq!(error_of(server.json("GET", path, ()), 401)["code"], "invalid_api_key");
    }
    let refusal = server.request("POST", "/v1/messages?beta=true", &[], BODY);
    assert_eq!(refusal.headers()["www-authenticate"], "Bearer");
    let error: Value = serde_json::from_str(refusal.body()).unwrap();
    assert_eq!([&error["type"], &error["error"]["type"]], ["error", "authentication_error"]);
}

#[test]
fn without_a_key_health_says_only_that_the_server_is_up_and_metrics_need_a_flag() {
    let server = guarded(Access { metrics_open: true, ..keyed() });
    assert_eq!(server.json("GET", "/health", ()), (200, json!({"status": "ok"})));
    assert!(server.request("GET", "/health", &[("x-api-key", "one")], ()).body().contains("requests_running"));
    assert_eq!(["/metrics", "/v1/models"].map(|path| server.send("GET", path, ()).0), [200, 401]);
    assert_eq!(["/", "/api/hello"].map(|path| server.send("HEAD", path, ()).0), [200; 2]);
}

#[test]
fn a_changed_key_file_takes_effect_and_a_bad_one_locks_everyone_out() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "ada: first\n").unwrap();
    let keys = Arc::new(Keys::new(&["fixed".into()], "", Some(file.path().into())).unwrap());
    let server = guarded(Access { keys: keys.clone(), ..Access::default() });
    let statuses = || ["fixed", "first", "second"].map(|key| status(&server, &[("x-api-key", key)]));
    assert_eq!(statuses(), [200, 200, 401]);

    fs::write(&file, "second\n").unwrap();
    let start = Instant::now();
    while statuses() != [200, 401, 200] {
        assert!(start.elapsed() < PATIENCE);
        std::thread::sleep(Duration::from_millis(100));
    }
    for (text, mode, expected) in [
        ("# Nobody\n", 0o600, [401; 3]),
        ("first\nnot a key\n", 0o600, [401; 3]),
        ("first\n", 0o640, [401; 3]),
        ("first\n", 0o600, [200, 200, 401]),
    ] {
        fs::write(&file, text).unwrap();
        fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
        keys.reload();
        assert_eq!(statuses(), expected, "{text}");
    }
}

#[test]
fn a_foreign_page_is_refused_before_any_work_and_local_ones_are_served() {
    let served = reciting();
    let (engine, server) = (served.engine.clone(), Server::start(served));
    for origin in
        ["https://blog.example", "null", "http://localhost.example", "http://127.0.0.1.example", "http://10.0.0.2"]
    {
        for (method, path) in [("POST", COMPLETIONS), ("OPTIONS", COMPLETIONS), ("POST", "/v1/messages")] {
            let refusal =
                server.request(method, path, &[("Origin", origin), ("Access-Control-Request-Method", "POST")], BODY);
            assert!(refusal.status() == 403 && refusal.body().contains("--allowed-origin"), "{refusal:?}");
            assert!(!refusal.headers().contains_key("access-control-allow-origin"));
        }
    }
    assert_eq!(engine.status().prompt_tokens, 0);
    for origin in
        ["http://localhost:3000", "https://app.localhost", "http://127.0.0.1", "http://[::1]:80", "app://notes"]
    {
        let reply = server.request("POST", COMPLETIONS, &[("Origin", origin)], BODY);
        assert!(reply.status() == 200 && reply.headers()["access-control-allow-origin"] == origin, "{reply:?}");
    }
}

#[test]
fn the_server_s_own_page_may_call_it_by_its_address_alone() {
    let server = guarded(Access::default());
    let from = |origin, host| status(&server, &[("Origin", origin), ("Host", host)]);
    assert_eq!(from("http://10.0.0.2:8080", "10.0.0.2:8080"), 200);
    assert_eq!(from("http://10.0.0.2:3000", "10.0.0.2:8080"), 403);
    assert_eq!(from("http://[fd00::2]:8080", "[fd00::2]:8080"), 200);
    // The check of `Host` lets this name pass.
    assert_eq!(from("http://other.local:8080", "other.local:8080"), 403);
}

#[test]
fn the_dashboard_needs_no_key_and_its_data_does() {
    let server = guarded(Access { metrics_open: true, ..keyed() });
    let page = server.request("GET", "/dashboard/", &[], ());
    assert!(page.status() == 200 && page.body().contains("fetch(") && !page.body().contains("scripted"));
    assert!(page.headers()["content-security-policy"].to_str().unwrap().starts_with("default-src 'none';"));
    assert_eq!(server.send("GET", "/stats", ()).0, 401);
    assert!(server.request("GET", "/stats", &[("x-api-key", "one")], ()).body().contains("scripted"));
}

#[test]
fn an_allowed_origin_passes_preflight_without_a_key_and_can_read_errors() {
    let origins = Origins::new(&strings(&["HTTPS://Chat.example:443/"])).unwrap();
    let (server, origin) = (guarded(Access { origins, ..keyed() }), ("Origin", "https://chat.example"));
    let asked =
        [origin, ("Access-Control-Request-Method", "POST"), ("Access-Control-Request-Headers", "authorization")];
    let preflight = server.request("OPTIONS", CHAT, &asked, ());
    let granted = |name| preflight.headers()[format!("access-control-allow-{name}")].to_str().unwrap();
    assert_eq!((preflight.status().as_u16(), granted("origin"), granted("headers")), (204, origin.1, "authorization"));
    assert!(granted("methods").contains("POST"));
    let refusal = server.request("POST", CHAT, &[origin], BODY);
    assert!(refusal.status() == 401 && refusal.headers()["access-control-allow-origin"] == origin.1);

    let any = guarded(Access { origins: Origins::new(&strings(&["*"])).unwrap(), ..Access::default() });
    assert_eq!(status(&any, &[origin]), 200);
    for bad in ["chat.example", "https://chat.example/app", "https://*.example", ""] {
        assert!(Origins::new(&strings(&[bad])).is_err(), "{bad}");
    }
}

#[test]
fn a_host_that_someone_else_could_own_is_refused() {
    let allowed = strings(&["LLM.example:8443", "*.corp.example"]);
    let [loopback, network] = [false, true].map(|network| {
        let hosts = Hosts::new(&allowed).unwrap().with_own_names("bound.example", Some("Box.office.example"), network);
        guarded(Access { hosts, ..Access::default() })
    });
    let statuses = |host| [&loopback, &network].map(|server| status(server, &[("Host", host)]));
    for host in [
        "localhost:8080",
        "192.168.1.20:8080",
        "[::ffff:10.0.0.1]:8080",
        "tensorfold",
        "box.local.",
        "host.docker.internal:8080",
        "box.office.example",
        "bound.example",
        "llm.example",
        "a.corp.example",
    ] {
        assert_eq!(statuses(host), [200; 2], "{host}");
    }
    for host in ["rebound.example:8080", "localhost.example", "127.0.0.1.example", "xcorp.example", "a@localhost"] {
        assert_eq!(statuses(host), [403; 2], "{host}");
    }
    assert_eq!(statuses("box.vpn.example"), [403, 200]);
    assert!(loopback.request("GET", "/health", &[("Host", "rebound.example")], ()).body().contains("--allowed-host"));
    assert!(["https://llm.example", "llm.*", ""].iter().all(|bad| Hosts::new(&strings(&[bad])).is_err()));
}

#[test]
fn metrics_count_tokens_and_requests_by_key_and_status() {
    let served = Served { access: Access { metrics_open: true, ..keyed() }, ..reciting() };
    let (engine, server) = (served.engine.clone(), Server::start(served));
    assert_eq!(
        ["one", "three", "three", "wrong"].map(|key| status(&server, &[("x-api-key", key)])),
        [200, 200, 200, 401]
    );
    wait_for(&engine, |status| status.requests == 3 && status.running == 0);
    let scrape = server.request("GET", "/metrics", &[], ());
    assert!(scrape.headers()["content-type"].to_str().unwrap().starts_with("text/plain; version=0.0.4"));
    for line in [
        "# TYPE tensorfold:prompt_tokens_total counter",
        "tensorfold:prompt_tokens_total 3",
        "tensorfold:generation_tokens_total 6",
        "tensorfold:requests_total{key=\"cli-1\",status=\"200\"} 1",
        "tensorfold:requests_total{key=\"env-2\",status=\"200\"} 2",
        "tensorfold:requests_total{key=\"\",status=\"401\"} 1",
        "tensorfold:num_requests_running 0.0",
        "tensorfold:spec_decode_num_accepted_tokens_total 0",
        "tensorfold:client_disconnections_total 0",
        "tensorfold:e2e_request_latency_seconds_count 3",
        "tensorfold:time_to_first_token_seconds_bucket{le=\"300.0\"} 3",
    ] {
        assert!(scrape.body().lines().any(|written| written == line), "{line}\n{}", scrape.body());
    }
}
