//! The four controllers.

use clap::ValueEnum;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Controller {
    CertRotation,
    AcFinalizer,
    KmsHsm,
    PcrStore,
}

impl Controller {
    pub fn name(self) -> &'static str {
        match self {
            Self::CertRotation => "cert-rotation",
            Self::AcFinalizer => "ac-finalizer",
            Self::KmsHsm => "kms-hsm",
            Self::PcrStore => "pcr-store",
        }
    }

    pub fn one_or_all(name: Option<Self>) -> Vec<Self> {
        name.map_or_else(|| Self::value_variants().to_vec(), |name| vec![name])
    }
}
