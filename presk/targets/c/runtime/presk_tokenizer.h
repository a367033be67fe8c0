/* A byte-level BPE tokenizer. Its tables are the file tokenizer.bin, mapped by presk_packed_map. */
#ifndef PRESK_TOKENIZER_H
#define PRESK_TOKENIZER_H

#include "presk_rt.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Returns NULL and gives tokens that the caller frees, or returns a message. A text that
   `is_marked` has its special tokens already, as one from a chat template does. */
const char *presk_text_encode(const void *tokenizer, const char *text, size_t bytes, int is_marked,
                              int32_t **tokens, int64_t *count);

/* A token's bytes, which may be part of a character. A token that it lacks has none. */
const char *presk_token_bytes(const void *tokenizer, int32_t token, size_t *bytes);

/* The length of the character that starts the text: 0 if it is unfinished, and -n if the first n
   bytes are no UTF-8. */
int psk_character(const char *text, size_t bytes, int32_t *code);

#ifdef __cplusplus
}
#endif
#endif
