//! Counts how a backend's cases end.

use std::panic::set_hook;

use burn_quant_suite::{Case, Outcome};

/// Prints a row for each group of the contract and for each extension. With `--failures`, it first
/// prints why each case failed.
pub fn print(cases: Vec<Case>) {
    let shows_failures = std::env::args().any(|argument| argument == "--failures");
    set_hook(Box::new(|_| {}));
    let mut rows: Vec<((bool, String), [usize; 3])> = Vec::new();
    for case in cases {
        let name = format!("{}::{}", case.group, case.name);
        let label = case.extension.map_or(case.group.to_owned(), |one| format!("{one:?}"));
        let key = (case.extension.is_some(), label);
        let column = match case.outcome() {
            Outcome::Passed => 0,
            Outcome::Failed(message) => {
                if shows_failures {
                    eprintln!("{name}\n{message}\n");
                }
                1
            }
            _ => 2,
        };
        let row = rows.iter().position(|(known, _)| *known == key).unwrap_or(rows.len());
        if row == rows.len() {
            rows.push((key, [0; 3]));
        }
        rows[row].1[column] += 1;
    }
    rows.sort_by_key(|((is_extension, _), _)| *is_extension);
    println!("| Cases | Passed | Failed | Skipped |\n|---|--:|--:|--:|");
    for ((_, label), [passed, failed, skipped]) in rows {
        println!("| `{label}` | {passed} | {failed} | {skipped} |");
    }
}
