//! What a test cannot run without. A test that lacks it is reported as ignored, with the reason, and never as passed.

use std::{
    env,
    path::PathBuf,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result};
pub use libtest_mimic::Trial;
use libtest_mimic::{Arguments, Completion, Failed};

use crate::programs;

/// Something that not every machine has.
#[derive(Debug, Clone, Copy)]
pub enum Need {
    /// This environment variable, set to something.
    Variable(&'static str),
    /// This program, on the path.
    Program(&'static str),
    /// This minor version of Kubernetes, or a later one.
    Kubernetes(&'static str),
    /// Something that the caller has found to be missing, as this says.
    Unmet(&'static str),
}

impl Need {
    /// The recorded boots and other projects' samples, which are too large or not ours to commit: see [`shared_data`].
    pub const SHARED_DATA: Self = Self::Variable(SHARED);

    pub(crate) fn unmet(self) -> Option<String> {
        match self {
            Self::Kubernetes(minor) => {
                programs::kubernetes_is_before(minor).then(|| format!("it needs Kubernetes {minor}"))
            }
            Self::Unmet(why) => Some(why.to_owned()),
            Self::Variable(name) => {
                env::var_os(name).is_none_or(|value| value.is_empty()).then(|| format!("{name} is not set"))
            }
            Self::Program(name) => {
                Command::new(name).arg("--version").output().is_err().then(|| format!("{name} is not installed"))
            }
        }
    }
}

const SHARED: &str = "HANDOVER_SHARED";

/// A folder of [`Need::SHARED_DATA`].
pub fn shared_data(folder: &str) -> Result<PathBuf> {
    Ok(PathBuf::from(env::var_os(SHARED).with_context(|| format!("{SHARED} is not set"))?).join("data").join(folder))
}

/// A test that runs if all its `needs` are met.
pub fn test(name: &str, needs: &[Need], test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    let needs = needs.to_vec();
    Trial::ignorable_test(name, move || match needs.into_iter().find_map(Need::unmet) {
        Some(why) => Ok(Completion::ignored_with(why)),
        None => test().map(|()| Completion::Completed).map_err(|error| Failed::from(format!("{error:#}"))),
    })
}

/// The `main` of a target of such tests, which has `harness = false`.
pub fn main(tests: Vec<Trial>) -> ExitCode {
    handover_runtime::process::install_tls_provider();
    libtest_mimic::run(&Arguments::from_args(), tests).exit_code()
}
