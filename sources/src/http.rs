//! A GET whose every hop is checked.

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use ipnet::IpNet;
use reqwest::header::LOCATION;
use reqwest::{Client, Response, redirect};
use secrecy::ExposeSecret;
use wakegate_auth::Login;

use crate::{SourceError, SourceUrl};

const MAX_REDIRECTS: usize = 5;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// The last hop.
pub(crate) struct Found<'a> {
    pub(crate) response: Response,
    pub(crate) url: SourceUrl,
    pub(crate) addresses: Vec<SocketAddr>,
    /// None if a redirect led to another origin.
    pub(crate) login: Option<&'a Login>,
}

pub(crate) async fn get<'a>(
    mut url: SourceUrl,
    mut login: Option<&'a Login>,
    allowed: &[IpNet],
) -> Result<Found<'a>, SourceError> {
    for _ in 0..=MAX_REDIRECTS {
        let addresses = url.addresses(allowed).await?;
        let mut client = Client::builder()
            .no_proxy()
            .redirect(redirect::Policy::none())
            .resolve_to_addrs(url.host(), &addresses)
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(STALL_TIMEOUT)
            .user_agent("wakegate");
        if url.0.scheme() == "http" {
            client = client.tls_certs_only([]);
        }
        let mut request = client.build().map_err(|error| failed(&url, error))?.get(url.0.clone());
        if let Some(login) = login {
            request = request.basic_auth(login.username.expose_secret(), Some(login.password.expose_secret()));
        }
        let response = request.send().await.map_err(|error| failed(&url, error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(Found { response, url, addresses, login });
        }
        let location = response.headers().get(LOCATION).filter(|_| status.is_redirection());
        let next = location.and_then(|to| SourceUrl::parse(url.0.join(to.to_str().ok()?).ok()?.as_str()).ok());
        let next = next.ok_or_else(|| SourceError::Refused(format!("{url} answered {status}")))?;
        login = login.filter(|_| next.0.origin() == url.0.origin());
        url = next;
    }
    Err(SourceError::Refused(format!("{url} redirects too often")))
}

pub(crate) fn failed(url: &SourceUrl, error: reqwest::Error) -> SourceError {
    let error: &dyn Error = &error.without_url();
    let cause = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    SourceError::Refused(format!("cannot fetch {url}: {cause}"))
}
