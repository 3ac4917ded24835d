//! What every request passes on its way in and out: access, CORS, the spelling of its path and the shape of its error.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{OriginalUri, Request, State};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_MAX_AGE,
    ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD, CONTENT_LENGTH, RETRY_AFTER, VARY, WWW_AUTHENTICATE,
};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;

use super::access::{Access, Exposure};
use super::error::ApiError;
use super::exchange::Exchange;
use super::metrics::Metrics;
use super::record::Record;
use super::{Served, body, dashboard};

/// Under the wait at which the official SDKs stop believing it.
const RETRY_SECONDS: HeaderValue = HeaderValue::from_static("5");

struct Gate {
    access: Access,
    metrics: Arc<Metrics>,
    /// None while the model loads.
    served: Option<Arc<Served>>,
}

/// Puts the gate before `routes`, whose paths have no `/v1` and no final slash.
pub fn guard(routes: Router, served: Arc<Served>) -> Router {
    let routes = routes
        .fallback(|request| misdirected(request, ApiError::unknown_route))
        .method_not_allowed_fallback(|request| misdirected(request, ApiError::wrong_method));
    Gate { access: served.access.clone(), metrics: served.metrics.clone(), served: Some(served) }.before(routes)
}

/// The gate with nothing behind it yet.
pub fn closed(access: Access) -> Router {
    let loading = async |request: Request| match exposure(request.uri().path()) {
        Exposure::Liveness => (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": "loading"}))).into_response(),
        _ => {
            refuse(request, ApiError::unavailable("model_loading", "the model is still loading")).await.into_response()
        }
    };
    Gate { access, metrics: Arc::default(), served: None }
        .before(Router::new().route("/dashboard", get(dashboard::page)).fallback(loading))
}

impl Gate {
    /// Only an outer router's layer runs before the path is matched.
    fn before(self, routes: Router) -> Router {
        Router::new().fallback_service(routes).layer(from_fn_with_state(Arc::new(self), pass))
    }
}

async fn pass(State(gate): State<Arc<Gate>>, mut request: Request, routes: Next) -> Response {
    let route = route(&request);
    *request.uri_mut() = plain(request.uri());
    let (path, headers) = (request.uri().path(), request.headers());
    let exposure = exposure(path);
    let anthropic =
        path.starts_with("/messages") || path.starts_with("/models") && headers.contains_key("anthropic-version");
    let is_preflight = request.method() == Method::OPTIONS && headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD);
    let origin = gate.access.origins.allowed(headers).cloned();
    let is_routine = exposure != Exposure::Everything || is_preflight || path == "/stats";
    let record = Arc::new(Record::new(route, is_routine, gate.metrics.clone()));

    let mut response = if is_preflight {
        gate.access.origins.check(headers).map(|()| preflight(headers)).into_response()
    } else {
        match gate.access.admit(headers, exposure) {
            Ok(caller) => {
                record.admitted(&caller);
                request.extensions_mut().insert(caller);
                if let Some(served) = &gate.served {
                    request.extensions_mut().insert(Exchange::new(served.clone(), record.clone()));
                }
                routes.run(request).await
            }
            Err(error) => refuse(request, error).await.into_response(),
        }
    };

    let error = response.extensions_mut().remove::<ApiError>();
    record.answered(response.status(), error.as_ref());
    if let Some(error) = error.filter(|_| anthropic) {
        response.headers_mut().remove(CONTENT_LENGTH);
        *response.body_mut() = Body::from(error.to_anthropic().to_string());
    }
    if response.status() == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    if response.status() == StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert(RETRY_AFTER, RETRY_SECONDS);
    }
    response.headers_mut().insert(VARY, HeaderValue::from_static("Origin"));
    response.headers_mut().extend(origin.map(|origin| (ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    response
}

fn exposure(path: &str) -> Exposure {
    match path {
        "/" | "/health" | "/api/hello" | "/dashboard" => Exposure::Liveness,
        "/metrics" => Exposure::Metrics,
        _ => Exposure::Everything,
    }
}

/// The method and the path as they were sent. A query could hold anything, so it is left out.
fn route(request: &Request) -> String {
    let uri = request.extensions().get().map_or(request.uri(), |OriginalUri(uri)| uri);
    format!("{:.16} {:.128}", request.method().as_str(), uri.path())
}

fn plain(uri: &Uri) -> Uri {
    let path = uri.path().trim_matches('/');
    let path = path.strip_prefix("v1").filter(|rest| rest.is_empty() || rest.starts_with('/')).unwrap_or(path);
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    format!("/{}{query}", path.trim_start_matches('/')).parse().unwrap_or_else(|_| uri.clone())
}

fn preflight(asked: &HeaderMap) -> Response {
    let fixed = [(ACCESS_CONTROL_ALLOW_METHODS, "GET, HEAD, POST, DELETE"), (ACCESS_CONTROL_MAX_AGE, "600")];
    let headers =
        asked.get(ACCESS_CONTROL_REQUEST_HEADERS).map(|names| [(ACCESS_CONTROL_ALLOW_HEADERS, names.clone())]);
    // Chrome asks for this before a public page may reach a private address.
    (StatusCode::NO_CONTENT, fixed, headers, [("access-control-allow-private-network", "true")], ()).into_response()
}

async fn misdirected(request: Request, why: fn(&str) -> ApiError) -> ApiError {
    let error = why(&route(&request));
    refuse(request, error).await
}

async fn refuse(request: Request, error: ApiError) -> ApiError {
    body::discard(request).await;
    error
}
