//! A certificate authority of this installation's own.
//!
//! It is name-constrained to the preview domain, so trusting it lets its key speak for nothing else. Each domain has
//! its own, and going back to an earlier domain finds the CA that visitors already trust.

use aws_lc_rs::digest;
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DistinguishedName, DnType, ExtendedKeyUsagePurpose,
    GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose, NameConstraints,
};
use rustls::sign::CertifiedKey;
use time::{Duration, OffsetDateTime};

use crate::{CertError, Storage, from_pem};

const CA_LIFETIME: Duration = Duration::days(20 * 365);
const WILDCARD_LIFETIME: Duration = Duration::days(90);
/// For visitors whose clocks run behind.
const BACKDATING: Duration = Duration::days(1);
/// The default is P-384, whose signature alone doubles the cost of a handshake.
const KEY_TYPE: &rcgen::SignatureAlgorithm = &rcgen::PKCS_ECDSA_P256_SHA256;
const CERTIFICATE_START: &str = "-----BEGIN CERTIFICATE-----";

pub struct LocalCa {
    domain: String,
    certificate_pem: String,
    issuer: Issuer<'static, KeyPair>,
}

impl LocalCa {
    /// How often a running server should issue itself a new wildcard.
    pub const REISSUE_EVERY: std::time::Duration = std::time::Duration::from_secs(24 * 3600);

    /// Loads the domain's CA, or makes it. Its key and certificate share one entry, so a crash cannot part them.
    pub fn open(storage: &dyn Storage, domain: &str) -> Result<Self, CertError> {
        let name = format!("ca-{domain}.key");
        let stored = match storage.load(&name)? {
            Some(stored) => stored,
            None => {
                let key = KeyPair::generate_for(KEY_TYPE)?;
                let made = key.serialize_pem() + &authority(domain, &key).self_signed(&key)?.pem();
                storage.save(&name, &made)?;
                made
            }
        };
        let (key, certificate) = stored.split_at(stored.find(CERTIFICATE_START).ok_or(CertError::NoCertificate)?);
        let key = KeyPair::from_pem(key).map_err(|_| CertError::NoKey)?;
        let issuer = Issuer::new(authority(domain, &key), key);
        Ok(Self { domain: domain.to_owned(), certificate_pem: certificate.to_owned(), issuer })
    }

    /// What visitors are to trust.
    pub fn certificate_pem(&self) -> &str {
        &self.certificate_pem
    }

    pub fn issue_wildcard(&self) -> Result<CertifiedKey, CertError> {
        let mut params = valid_for(WILDCARD_LIFETIME, "Wakegate previews");
        params.subject_alt_names = vec![rcgen::SanType::DnsName(format!("*.{}", self.domain).try_into()?)];
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate_for(KEY_TYPE)?;
        let certificate = params.signed_by(&key, &self.issuer)?;
        from_pem(certificate.pem().as_bytes(), key.serialize_pem().as_bytes(), &self.domain)
    }
}

/// The name comes from the key: it must be the same at every start, and browsers confuse two CAs that share one.
fn authority(domain: &str, key: &KeyPair) -> CertificateParams {
    let key_digest = digest::digest(&digest::SHA256, key.public_key_raw());
    let mut params = valid_for(CA_LIFETIME, &format!("Wakegate local CA {}", hex::encode(&key_digest.as_ref()[..4])));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params.name_constraints = Some(NameConstraints {
        permitted_subtrees: vec![GeneralSubtree::DnsName(domain.to_owned())],
        // A constraint binds only its own kind of name (RFC 5280, 4.2.1.10), so addresses need one too.
        excluded_subtrees: vec![
            GeneralSubtree::IpAddress(CidrSubnet::V4([0; 4], [0; 4])),
            GeneralSubtree::IpAddress(CidrSubnet::V6([0; 16], [0; 16])),
        ],
    });
    params
}

fn valid_for(lifetime: Duration, common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = OffsetDateTime::now_utc() - BACKDATING;
    params.not_after = params.not_before + lifetime;
    params
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::collections::HashMap;
    use std::sync::Arc;

    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::pem::PemObject;
    use rustls::pki_types::{CertificateDer, ServerName, UnixTime};

    use super::*;

    #[derive(Default)]
    struct Memory(RefCell<HashMap<String, String>>);

    impl Storage for Memory {
        fn load(&self, name: &str) -> std::io::Result<Option<String>> {
            Ok(self.0.borrow().get(name).cloned())
        }

        fn save(&self, name: &str, contents: &str) -> std::io::Result<()> {
            self.0.borrow_mut().insert(name.into(), contents.into());
            Ok(())
        }
    }

    #[test]
    fn the_wildcard_signs_with_p256() {
        let wildcard = LocalCa::open(&Memory::default(), "preview.test").unwrap().issue_wildcard().unwrap();
        assert!(wildcard.key.choose_scheme(&[rustls::SignatureScheme::ECDSA_NISTP256_SHA256]).is_some());
    }

    fn trusts(ca: &LocalCa, leaf: &CertificateDer<'_>, name: &'static str) -> bool {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(ca.certificate_pem().as_bytes()).unwrap()).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build().unwrap();
        verifier.verify_server_cert(leaf, &[], &ServerName::try_from(name).unwrap(), &[], UnixTime::now()).is_ok()
    }

    #[test]
    fn trust_in_the_first_certificate_outlasts_restarts_and_a_detour_to_another_domain() {
        let storage = Memory::default();
        let first = LocalCa::open(&storage, "preview.test").unwrap();
        LocalCa::open(&storage, "other.test").unwrap();
        let wildcard = LocalCa::open(&storage, "preview.test").unwrap().issue_wildcard().unwrap();
        assert!(trusts(&first, &wildcard.cert[0], "ws-1.preview.test"));
    }

    #[test]
    fn its_key_can_speak_for_no_other_name_or_address() {
        let ca = LocalCa::open(&Memory::default(), "preview.test").unwrap();
        for (name, allowed) in [("a.preview.test", true), ("bank.example", false), ("192.0.2.1", false)] {
            let params = CertificateParams::new([name.to_owned()]).unwrap();
            let forged = params.signed_by(&KeyPair::generate().unwrap(), &ca.issuer).unwrap();
            assert_eq!(trusts(&ca, forged.der(), name), allowed, "{name}");
        }
    }
}
