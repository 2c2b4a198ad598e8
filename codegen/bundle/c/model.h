/* A model's insides, for the pool and the program. */
#ifndef NPU_MODEL_H
#define NPU_MODEL_H

#include "decode.h"
#include "picture.h"
#include "runtime.h"

struct npu_model {
    const npu_bundle *bundle;
    const npu_part *part;
    npu_context context;
    npu_picture *pictures; /* One for each input. Only a picture's is open. */
    uint8_t *is_set;
    npu_mapping mapping;
    npu_decoding decoding;
    int has_run, answer_count; /* The count is -1 until the outputs are decoded. */
    char path[];
};

npu_model *npu_open_on(const char *folder, const npu_options *options, int core, int times_layers);
const npu_bundle *npu_bundle_of(const npu_options *options);
/* By its index among all of the part's inputs, so state can be written too. */
int npu_write_input(npu_model *model, int port, const npu_view *values);

/* Does `work`, and fails if the process meanwhile prints a line that begins with `mark`. */
int npu_watch(const char *mark, int (*work)(npu_model *), npu_model *model);

#endif
