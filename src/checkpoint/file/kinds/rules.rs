//! Finds the first of a config's rules that is for a layer, in a time that does not grow with their number.

use std::collections::HashMap;

use fancy_regex::Regex;

use super::{Outcome, Refusal};

/// How a rule names its layers.
pub enum Target<'a> {
    Path(&'a str),
    /// It matches from the start of a path, as in Python's `re.match`.
    Pattern(&'a str),
}

/// Tools write a rule for each of thousands of layers, so those that only spell out a path share a trie.
pub struct Rules<T> {
    values: Vec<T>,
    trie: Node,
    others: Vec<(usize, Regex)>,
}

#[derive(Default)]
struct Node {
    /// `None` stands for any character.
    next: HashMap<Option<char>, Node>,
    /// The first rule for a path that starts so, and the first for one that ends here.
    starts: Option<usize>,
    ends: Option<usize>,
}

/// Longer paths go to the regular expressions, which keeps the trie shallow.
const LONGEST: usize = 512;

/// The characters of a pattern that has no operator but `.` and anchors, and whether it must end there.
fn spelt_out(pattern: &str) -> Option<(Vec<Option<char>>, bool)> {
    let (mut rest, mut steps) = (pattern.strip_prefix('^').unwrap_or(pattern).chars(), Vec::new());
    while let Some(one) = rest.next().filter(|_| steps.len() <= LONGEST) {
        steps.push(match one {
            '$' if rest.as_str().is_empty() => return Some((steps, true)),
            '.' => None,
            '\\' => Some(rest.next().filter(|escaped| ['.', '-', '_'].contains(escaped))?),
            _ if one.is_alphanumeric() || ['_', '-'].contains(&one) => Some(one),
            _ => return None,
        });
    }
    (steps.len() <= LONGEST).then_some((steps, false))
}

impl Node {
    fn first(&self, path: &str) -> Option<usize> {
        let mut rest = path.chars();
        let deeper = match rest.next() {
            None => [self.ends, None],
            own => [own, None].map(|step| self.next.get(&step)?.first(rest.as_str())),
        };
        deeper.into_iter().chain([self.starts]).flatten().min()
    }
}

impl<T> Rules<T> {
    pub fn new<'a>(all: impl IntoIterator<Item = (Target<'a>, T)>) -> Outcome<Self> {
        let mut rules = Self { values: Vec::new(), trie: Node::default(), others: Vec::new() };
        for (index, (target, value)) in all.into_iter().enumerate() {
            rules.values.push(value);
            let pattern = match target {
                Target::Path(path) => format!("{}$", regex::escape(path)),
                Target::Pattern(pattern) => pattern.to_owned(),
            };
            if let Some((steps, is_whole)) = spelt_out(&pattern) {
                let node = steps
                    .into_iter()
                    .fold(&mut rules.trie, |node, step| node.next.entry(step).or_default());
                if is_whole { &mut node.ends } else { &mut node.starts }.get_or_insert(index);
            } else {
                let regex = Regex::new(&format!("^(?:{pattern})"));
                rules.others.push((index, regex.map_err(|_| unread(&pattern))?));
            }
        }
        Ok(rules)
    }

    pub fn first(&self, path: &str) -> Outcome<Option<&T>> {
        let mut first = self.trie.first(path);
        for (index, regex) in &self.others {
            if first.is_some_and(|first| first < *index) {
                break;
            }
            if regex.is_match(path).map_err(|_| unread(regex.as_str()))? {
                first = Some(*index);
            }
        }
        Ok(first.map(|index| &self.values[index]))
    }
}

fn unread(pattern: &str) -> Refusal {
    Refusal::Unread(format!("the pattern {pattern:?}"))
}
