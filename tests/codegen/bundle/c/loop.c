/* A user's loop of frames. It prints how often the later ones allocated, and the last one's masks. */
#include <stdio.h>
#include <stdlib.h>

#include "npu.h"

int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void *, size_t),
                                              void (*)(const volatile void *));
static int allocations;

static void on_malloc(const volatile void *memory, size_t size)
{
    allocations += memory && size;
}

static void on_free(const volatile void *memory)
{
    (void)memory;
}

int main(int count, char **words)
{
    static uint8_t pixels[48 * 64 * 3];
    const npu_answer *answers;
    npu_frame frame = {NPU_RGB, 64, 48, pixels, 0, NULL};
    npu_options options = {.size = count > 2 ? atoi(words[2]) : 0};
    npu_model *model = npu_open(words[1], &options);
    npu_pool *pool = npu_pool_open(words[1], &options, 2);
    if (!model || !pool || !fread(pixels, sizeof pixels, 1, stdin))
        return 1;
    int found = 0;
    for (int turn = 0; turn < 8; turn++) {
        if (turn == 2)
            __sanitizer_install_malloc_and_free_hooks(on_malloc, on_free);
        found = npu_infer(model, &frame, &answers);
        if (found < 0 || npu_pool_submit(pool, &frame) || !npu_pool_next(pool))
            return 1;
    }
    printf("%d\n", allocations);
    for (npu_mask mask; found-- && !npu_get_mask(model, answers++, &mask); puts(""))
        for (int i = 0; i < mask.width * mask.height; i++)
            putchar('0' + mask.pixels[i]);
    npu_pool_close(pool);
    npu_close(model);
    return 0;
}
