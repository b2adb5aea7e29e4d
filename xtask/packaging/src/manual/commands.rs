//! A program's commands and flags, from the definitions that also make its `--help`.

use clap::{Arg, Command};

use super::{code, codes, one_line, table};

pub fn of(mut program: Command) -> String {
    program.build();
    let is_listed = |arg: &&Arg| !arg.is_hide_set() && arg.get_id() != "help" && arg.get_id() != "version";
    let (mut text, mut listed) = (String::new(), Vec::<[String; 3]>::new());
    for command in program.get_subcommands().filter(|command| !command.is_hide_set() && command.get_name() != "help") {
        let about = command.get_long_about().or(command.get_about()).map(ToString::to_string).unwrap_or_default();
        text += &format!("### {} {}\n\n{}\n\n", program.get_name(), command.get_name(), sentence(&about));
        let arguments = command.get_arguments().filter(is_listed);
        let (known, new): (Vec<_>, Vec<_>) = arguments.partition(|arg| listed.contains(&row(arg)));
        if !new.is_empty() {
            text += &format!("{}\n", table(["Argument", "Default", "Meaning"], new.iter().copied().map(row)));
        }
        if !known.is_empty() {
            let also = if new.is_empty() { "" } else { "also " };
            text += &format!("It {also}takes {}, as described above.\n\n", codes(known.into_iter().map(name)));
        }
        listed.extend(new.into_iter().map(row));
    }
    text
}

fn name(arg: &Arg) -> String {
    arg.get_long().map_or_else(|| arg.to_string().replace(['<', '>'], ""), |long| format!("--{long}"))
}

fn row(arg: &Arg) -> [String; 3] {
    let takes_value = arg.get_action().takes_values();
    let choices = arg.get_possible_values();
    let choices = Vec::from_iter(choices.iter().filter(|choice| !choice.is_hide_set()).map(|it| it.get_name()));
    let mut usage = arg.get_short().map(|short| format!("-{short}, ")).unwrap_or_default() + &name(arg);
    if takes_value && !arg.is_positional() {
        let value_name = arg.get_value_names().unwrap_or_default().join(" ");
        usage += &format!(" {}", if choices.is_empty() { value_name } else { choices.join("|") });
    }
    let help = arg.get_long_help().or(arg.get_help()).map(ToString::to_string).unwrap_or_default();
    // A default that clap does not know is written at the end of the help, in clap's form.
    let described = help.trim_end_matches('.').strip_suffix(']').and_then(|help| help.split_once(" [default: "));
    let default =
        codes(arg.get_default_values().iter().filter(|it| takes_value && !it.is_empty()).map(|it| it.display()));
    let (help, default) = described.unwrap_or((&help, &default));
    [code(usage), if arg.is_required_set() { "required" } else { default }.to_owned(), sentence(help)]
}

/// Clap takes the full stop off a help text of one paragraph.
fn sentence(help: &str) -> String {
    format!("{}.", one_line(help).trim_end_matches('.'))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[derive(clap::Parser)]
    #[command(name = "tool")]
    enum Tool {
        /// Runs.
        Run {
            /// Where [default: here].
            #[arg(long, value_name = "DIR")]
            at: Option<String>,
            /// How.
            #[arg(short, long, default_value = "a", value_parser = ["a", "b"])]
            mode: String,
            #[arg(long, hide = true)]
            hidden: bool,
        },
        /// Stops.
        Stop {
            /// Where [default: here].
            #[arg(long, value_name = "DIR")]
            at: Option<String>,
        },
    }

    #[test]
    fn a_flag_is_described_once_with_its_default() {
        assert_eq!(
            of(Tool::command()),
            "### tool run\n\nRuns.\n\n| Argument | Default | Meaning |\n|---|---|---|\n\
             | `--at DIR` | here | Where. |\n| `-m, --mode a\\|b` | `a` | How. |\n\n\
             ### tool stop\n\nStops.\n\nIt takes `--at`, as described above.\n\n"
        );
    }
}
