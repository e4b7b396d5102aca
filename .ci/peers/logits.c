// Writes llama.cpp's logits after some tokens, as f32.
// usage: logits MODEL OUT TOKEN...
#include <stdio.h>
#include <stdlib.h>

#include "llama.h"

int main(int argc, char **argv) {
    int count = argc - 3;
    llama_token tokens[count];
    for (int i = 0; i < count; i++) tokens[i] = atoi(argv[3 + i]);

    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;
    struct llama_context_params settings = llama_context_default_params();
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, settings);
    if (!context || llama_decode(context, llama_batch_get_one(tokens, count))) return 1;

    size_t words = llama_vocab_n_tokens(llama_model_get_vocab(model));
    FILE *out = fopen(argv[2], "wb");
    return !out || fwrite(llama_get_logits_ith(context, -1), sizeof(float), words, out) != words || fclose(out);
}
