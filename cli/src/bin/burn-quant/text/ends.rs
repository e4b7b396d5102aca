//! The tokens that end a text by their names alone.

use std::collections::BTreeSet;

/// llama.cpp ends at these whatever a file says. Those from `<|fim_pad|>` on pad or separate files in code.
const ENDS: &str = "<|eot_id|> <|eot|> <|eom_id|> <|im_end|> <|ifm|im_end|> <|end|> <|return|> <|call|> \
    <|calls|> <|flush|> <end_of_turn> <end_of_utterance> <|endoftext|> <|end_of_text|> </s> <EOT> _<EOT> \
    [EOT] [EOS] <eos> <turn|> <|tool_response> <｜end▁of▁sentence｜> [e~[ \
    <|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame> <|file_sep|> \
    <|plamo:file_separator|>";

/// The tokens that llama.cpp takes for an end by their text.
pub fn ends_by_name(tokens: &[String]) -> BTreeSet<u32> {
    let mut names: BTreeSet<_> = ENDS.split_whitespace().collect();
    let has = |name: &str| tokens.iter().any(|token| token == name);
    // In these vocabularies the two mean something else.
    if (has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>")) {
        names.remove("<|end|>");
    }
    if has("<|tool_response>") || has("<|plamo:eos|>") {
        names.remove("</s>");
    }
    (0..).zip(tokens).filter(|(_, text)| names.contains(text.as_str())).map(|(id, _)| id).collect()
}
