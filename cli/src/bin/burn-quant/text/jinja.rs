//! Jinja as the transformers library sets it up.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value, context};
use regex::Regex;

/// The text of a conversation in which the user has said `prompt`, with `tokens` as variables.
pub fn render(
    template: &str,
    system: Option<&str>,
    prompt: &str,
    tokens: &BTreeMap<String, String>,
) -> anyhow::Result<String> {
    // The `generation` tag only marks the assistant's words, for training.
    let marks = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")?;
    let template = marks.replace_all(template, "${1}${2}with${3}").replace("\r\n", "\n");
    let mut jinja = environment()?;
    tokens.iter().for_each(|(name, text)| jinja.add_global(name.clone(), text.clone()));
    let turns = system.map(|text| ("system", text)).into_iter().chain([("user", prompt)]);
    let variables = context! {
        messages => Vec::from_iter(turns.map(|(role, content)| context! { role, content })),
        add_generation_prompt => true,
        tools => (),
        documents => (),
    };
    Ok(jinja.render_str(&template, variables)?)
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn environment() -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    jinja.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(invalid)
    });
    jinja.add_filter("tojson", to_json);
    // In Python, text and mappings are sequences, and `None` is not iterable.
    for test in ["sequence", "iterable"] {
        jinja.add_test(test, |value: &Value| !value.is_none() && value.try_iter().is_ok());
    }
    Ok(jinja)
}

/// Python's `json.dumps`.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let usual = vec![if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()];
    let separators = options.get::<Option<Vec<String>>>("separators")?.unwrap_or(usual);
    let [comma, colon] =
        separators.try_into().map_err(|_| invalid("tojson takes two separators"))?;
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (style, ascii) =
        (Style { indent, comma, colon, sorted: flag("sort_keys")? }, flag("ensure_ascii")?);
    options.assert_all_used()?;
    let escaped = |c: char| match ascii && !c.is_ascii() {
        true => c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
        false => c.to_string(),
    };
    Ok(style.write(value, 0)?.chars().map(escaped).collect())
}

struct Style {
    indent: Option<usize>,
    comma: String,
    colon: String,
    sorted: bool,
}

impl Style {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let (open, close, items) = match value.kind() {
            ValueKind::Seq | ValueKind::Iterable => (
                '[',
                ']',
                value
                    .try_iter()?
                    .map(|item| self.write(&item, depth + 1))
                    .collect::<Result<Vec<_>, _>>()?,
            ),
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sorted {
                    keys.sort();
                }
                let item = |key: &Value| {
                    let (name, item) = (
                        self.write(&key.to_string().into(), 0)?,
                        self.write(&value.get_item(key)?, depth + 1)?,
                    );
                    Ok(format!("{name}{}{item}", self.colon))
                };
                ('{', '}', keys.iter().map(item).collect::<Result<_, Error>>()?)
            }
            _ => return serde_json::to_string(value).map_err(invalid),
        };
        let line = |depth| {
            self.indent
                .filter(|_| !items.is_empty())
                .map_or(String::new(), |indent| format!("\n{}", " ".repeat(indent * depth)))
        };
        let between = format!("{}{}", self.comma, line(depth + 1));
        Ok(format!("{open}{}{}{}{close}", line(depth + 1), items.join(&between), line(depth)))
    }
}
