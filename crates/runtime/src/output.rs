//! What commands print for people: a table, or JSON.

use std::{
    error::Error,
    io::{self, Write},
    process::ExitCode,
};

use handover_common::one_line;
use serde::Serialize;
use tabwriter::TabWriter;

/// The `-o` flag.
#[derive(Debug, Clone, Copy, clap::Args)]
pub struct OutputArgs {
    /// How to print the result.
    #[arg(short, long, value_enum, ignore_case = true, default_value = "table")]
    pub output: Format,
}

/// The values of `-o`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Aligned columns.
    Table,
    /// One JSON document.
    Json,
}

impl OutputArgs {
    /// Prints `value` as JSON, or `rows` under `header`.
    pub fn print<const N: usize>(
        self,
        value: &impl Serialize,
        header: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> io::Result<()> {
        match self.output {
            Format::Json => print(&(serde_json::to_string_pretty(value)? + "\n")),
            Format::Table => print(&table(header, rows)?),
        }
    }
}

/// Writes to standard output. A reader that left early, such as `head`, is no error.
pub fn print(text: &str) -> io::Result<()> {
    match io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// Ends a `main`: an error becomes one line with its causes, and a non-zero exit.
pub fn exit(result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("error: {}", causes(error.as_ref()));
    ExitCode::FAILURE
}

/// An error, and then its causes.
pub fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |error| (*error).source())
}

/// An error and its causes on one line, without those that the text before already quotes.
pub fn causes(error: &(dyn Error + 'static)) -> String {
    let mut text = String::new();
    for cause in chain(error) {
        // kube prints a refusal together with its whole Debug form.
        if let Some(kube::Error::Api(status)) = cause.downcast_ref() {
            text += if text.is_empty() { "" } else { ": " };
            // kube takes a watch's event that it cannot decode for an empty Status.
            text += if status.code == 0 && status.message.is_empty() {
                "an object cannot be decoded"
            } else {
                &status.message
            };
            break;
        }
        let part = cause.to_string();
        if !text.contains(&part) {
            text += if text.is_empty() { "" } else { ": " };
            text += &part;
        }
    }
    one_line(&text)
}

/// Aligned columns under `header`.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> io::Result<String> {
    let mut writer = TabWriter::new(Vec::new()).padding(3);
    writeln!(writer, "{}", header.join("\t"))?;
    for row in rows {
        // Cells hold other people's text, which must not move the cursor or the columns.
        let cells = row.map(|cell| if cell.is_empty() { "-".to_owned() } else { one_line(&cell) });
        writeln!(writer, "{}", cells.join("\t"))?;
    }
    let bytes = writer.into_inner().map_err(io::Error::other)?;
    String::from_utf8(bytes).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_whatever_the_cells_hold() {
        let rows = [["a\tb\n".to_owned(), String::new()], ["longer one".to_owned(), "\x1b[2J".to_owned()]];
        assert_eq!(
            table(["NAME", "NOTE"], rows).unwrap(),
            "NAME         NOTE\na\\tb\\n       -\nlonger one   \\u{1b}[2J\n"
        );
    }

    #[test]
    fn outside_text_stays_on_its_line_and_keeps_its_letters() {
        let error = anyhow::anyhow!("é\r\nerror: \x1b[2J\u{9b}\u{202e}").context("cannot read \"a\\b\"");
        let line = causes(error.as_ref());
        assert_eq!(line, r#"cannot read "a\b": é\r\nerror: \u{1b}[2J\u{9b}\u{202e}"#);
        assert_eq!(one_line(&line), line);
    }

    #[test]
    fn a_cause_is_told_once() {
        let error = anyhow::anyhow!("refused").context("connect: refused").context("cannot list pods");
        assert_eq!(causes(error.as_ref()), "cannot list pods: connect: refused");
    }
}
