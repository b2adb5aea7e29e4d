//! The reasons that a controller reports, from the doc comments of its enums.

use anyhow::{Context, Result, ensure};
use handover_lab::manual::page::{self, Section};
use syn::{Attribute, Expr, ExprLit, Item, Lit};

use super::{code, table};
use crate::read;

/// The controller, the file under its `src/`, the enum, and the heading of its table.
const ENUMS: [(&str, &str, &str, &str); 8] = [
    ("cert-rotation", "api/reason.rs", "Reason", "Reasons of a workload's state"),
    ("cert-rotation", "material/verdict.rs", "Cause", "Reasons for rejecting a Secret"),
    ("cert-rotation", "api/reason.rs", "EventReason", "Reasons of Events"),
    ("ac-finalizer", "api/reason.rs", "GuardReason", "Reasons of a CredentialGuard"),
    ("ac-finalizer", "api/reason.rs", "IssuerReason", "Reasons of an ApplicationCredential"),
    ("kms-hsm", "rotation/reason.rs", "Reason", "Reasons of an EtcdEncryption"),
    ("kms-hsm", "cause.rs", "Cause", "Reasons why a key cannot be used"),
    ("pcr-store", "api/reason.rs", "Reason", "Reasons of conditions and Events"),
];

pub fn of(controller: &str) -> Result<String> {
    let troubleshooting = page::sections(&read(&format!("docs/{controller}/troubleshooting.md"))?);
    let mut text = String::new();
    for (_, file, name, heading) in ENUMS.into_iter().filter(|(owner, ..)| *owner == controller) {
        let source = read(&format!("crates/{controller}/src/{file}"))?;
        let variants = variants(&source, name).with_context(|| format!("cannot read {name} in {file}"))?;
        // Two enums can have a reason of one name, so the link goes to the section that has most of this enum's.
        let share = |section: &&Section| variants.iter().filter(|(reason, _)| section.spans.contains(reason)).count();
        let linked = |reason: &String| {
            let section = troubleshooting.iter().rev().filter(|it| it.spans.contains(reason)).max_by_key(share);
            section.map_or(code(reason), |section| format!("[{}](troubleshooting.md#{})", code(reason), section.anchor))
        };
        let rows = variants.iter().map(|(reason, meaning)| [linked(reason), meaning.clone()]);
        text += &format!("### {heading}\n\n{}\n", table(["Reason", "Meaning"], rows));
    }
    Ok(text)
}

/// The name and doc comment of each variant of an enum.
fn variants(source: &str, name: &str) -> Result<Vec<(String, String)>> {
    let found = syn::parse_file(source)?.items.into_iter().find_map(|item| match item {
        Item::Enum(item) if item.ident == name => Some(item.variants),
        _ => None,
    });
    let described = found.context("there is no such enum")?.into_iter().map(|variant| {
        let comment = String::from_iter(variant.attrs.iter().filter_map(doc_line));
        ensure!(!comment.is_empty(), "{} needs a doc comment", variant.ident);
        Ok((variant.ident.to_string(), comment))
    });
    described.collect()
}

fn doc_line(attribute: &Attribute) -> Option<String> {
    match &attribute.meta.require_name_value().ok().filter(|pair| pair.path.is_ident("doc"))?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(line), .. }) => Some(line.value()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reason_needs_a_doc_comment() {
        let source = "enum A {\n/// One\n/// two.\n#[default]\nFirst }\nenum B { Bare }";
        assert_eq!(variants(source, "A").unwrap(), [("First".to_owned(), " One two.".to_owned())]);
        assert_eq!(variants(source, "B").unwrap_err().to_string(), "Bare needs a doc comment");
    }
}
