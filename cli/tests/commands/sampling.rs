use std::collections::BTreeSet;

use serde_json::json;

use crate::models::Model;
use crate::run::assert_refused;

#[test]
fn a_seed_repeats_an_answer_and_a_narrow_top_p_is_greedy() {
    let scratch = Model::for_folder().folder(json!({ "eos_token_id": null }));
    let answer = |options: &str| {
        scratch.run(&format!("generate --model model --format none --tokens 20 {options} a"))
    };
    let warm = |seed| answer(&format!("--temperature 2 --seed {seed}")).unwrap();
    assert_eq!(warm(1), warm(1));
    assert_eq!(BTreeSet::from([1, 2, 3].map(warm)).len(), 3);
    assert_eq!(answer("--temperature 2 --top-p 0.01"), answer("--seed 5"));
    assert_eq!(answer("--temperature 1e-30"), answer("--seed 5"));
    for (bad, name) in [
        ("--temperature=-1", "--temperature"),
        ("--temperature=NaN", "--temperature"),
        ("--top-p=0", "--top-p"),
        ("--top-p=1.5", "--top-p"),
    ] {
        assert_refused(answer(bad), &[name]);
    }
}

#[test]
fn tokens_are_drawn_as_often_as_the_softmax_says() {
    // After any token the logits are the same: the head reads a channel that all embeddings share.
    let mut model = Model::for_folder().saying("a");
    model.tensors.get_mut("model.embed_tokens.weight").unwrap().fill(1.0);
    let head = model.tensors.get_mut(crate::models::HEAD).unwrap();
    for (token, logit) in [-99.0, -99.0, -99.0, 2.0 * 6f32.ln(), 2.0 * 3f32.ln(), 0.0, -99.0, -99.0]
        .into_iter()
        .enumerate()
    {
        head[token * crate::models::WIDTH] = logit;
    }
    let scratch = model.folder(json!({}));
    for (top_p, expected) in [(1.0, [300, 150, 50]), (0.8, [333, 167, 0])] {
        let line = format!(
            "generate --model model --format none --tokens 500 --temperature 2 --top-p {top_p} a"
        );
        let answer = scratch.run(&line).unwrap();
        for (word, expected) in ["a", "b", "c"].into_iter().zip(expected) {
            let count = answer.matches(word).count();
            assert!(
                count.abs_diff(expected) as f64 <= 3.0 * (expected as f64).sqrt(),
                "{word}: {count}"
            );
        }
    }
}

#[test]
fn a_system_message_goes_before_the_prompt_or_is_refused() {
    let scratch = Model::for_folder().folder(json!({}));
    assert_refused(scratch.run("prompt --model model --system b a"), &["no chat template"]);
    scratch.put(
        "model/chat_template.jinja",
        "{% for one in messages %}{{ one.role }}={{ one.content }};{% endfor %}",
    );
    assert!(
        scratch.run("prompt --model model --system b a").unwrap().contains("\"system=b;user=a;\"")
    );
}
