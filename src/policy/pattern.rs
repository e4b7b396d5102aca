use regex::Regex;

use crate::{Error, Result};

/// A regular expression over names, as burn-store has them: it may match anywhere.
#[derive(Clone, Debug)]
pub struct Pattern(pub Regex);

impl Pattern {
    pub fn new(pattern: &str) -> Result<Self> {
        Regex::new(pattern).map(Self).map_err(|cause| {
            Error::pattern(pattern.to_owned(), format!("is no regular expression: {cause}"))
        })
    }

    /// Refuses one that matches none of `names`, which is most often a misspelling.
    pub fn matching<'a>(
        pattern: &str,
        mut names: impl Iterator<Item = &'a str> + Clone,
    ) -> Result<Self> {
        let (this, example) = (Self::new(pattern)?, names.clone().last().unwrap_or_default());
        names.any(|name| this.matches(name)).then_some(this).ok_or_else(|| {
            let problem = format!("matches nothing; the names are such as {example:?}");
            Error::pattern(pattern.to_owned(), problem)
        })
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.is_match(name)
    }
}
