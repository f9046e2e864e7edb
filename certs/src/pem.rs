use rustls::CertificateError::{ExpiredContext, NotValidYetContext};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::CertifiedKey;

use crate::CertError;

/// Reads a chain (leaf first) and its key, and checks that they can serve every preview under `domain`.
pub fn from_pem(chain: &[u8], key: &[u8], domain: &str) -> Result<CertifiedKey, CertError> {
    let chain: Vec<_> =
        CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>().map_err(|_| CertError::NoCertificate)?;
    let leaf = ParsedCertificate::try_from(chain.first().ok_or(CertError::NoCertificate)?)?;
    let covered = ServerName::try_from(format!("any-preview.{domain}"))
        .is_ok_and(|name| rustls::client::verify_server_name(&leaf, &name).is_ok());
    if !covered {
        return Err(CertError::NotWildcard(domain.to_owned()));
    }
    // Whom visitors trust is not known here. But the dates are checked before the issuer, so no roots are needed.
    let (provider, no_roots) = (rustls::crypto::aws_lc_rs::default_provider(), rustls::RootCertStore::empty());
    let dated = verify_server_cert_signed_by_trust_anchor(
        &leaf,
        &no_roots,
        &[],
        UnixTime::now(),
        provider.signature_verification_algorithms.all,
    );
    if let Err(rustls::Error::InvalidCertificate(ExpiredContext { .. } | NotValidYetContext { .. })) = dated {
        return Err(CertError::OutOfDate);
    }
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| CertError::NoKey)?;
    CertifiedKey::from_der(chain, key, &provider).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => CertError::KeyMismatch,
        error => error.into(),
    })
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    fn pair(name: &str) -> (String, String) {
        let made = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
        (made.cert.pem(), made.signing_key.serialize_pem())
    }

    fn load(chain: &str, key: &str) -> Result<CertifiedKey, CertError> {
        from_pem(chain.as_bytes(), key.as_bytes(), "preview.test")
    }

    #[test]
    fn files_load_with_windows_line_ends_and_joined_into_one() {
        let (chain, key) = pair("*.preview.test");
        let both = format!("Bag Attributes\n{key}{chain}").replace('\n', "\r\n");
        assert!(load(&both, &both).is_ok());
    }

    #[test]
    fn each_wrong_pair_is_named() {
        let (chain, key) = pair("*.preview.test");
        let (other_chain, other_key) = pair("preview.test");
        assert_matches!(load(&key, &key), Err(CertError::NoCertificate));
        assert_matches!(load(&chain, &chain), Err(CertError::NoKey));
        assert_matches!(load(&chain, &other_key), Err(CertError::KeyMismatch));
        assert_matches!(load(&other_chain, &other_key), Err(CertError::NotWildcard(_)));

        let (mut old, key) = (
            rcgen::CertificateParams::new(["*.preview.test".to_owned()]).unwrap(),
            rcgen::KeyPair::generate().unwrap(),
        );
        old.not_after = rcgen::date_time_ymd(2020, 1, 1);
        assert_matches!(load(&old.self_signed(&key).unwrap().pem(), &key.serialize_pem()), Err(CertError::OutOfDate));
    }
}
