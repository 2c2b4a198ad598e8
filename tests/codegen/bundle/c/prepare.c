/* Prepares the frame on stdin as the numbers of its arguments say, and prints the input's bytes. */
#include <stdio.h>
#include <stdlib.h>

#include "picture.h"
#include "runtime.h"

const npu_bundle npu_this_bundle;
const npu_runtime npu_vendor;

int main(int count, char **words)
{
    int given[16] = {0};
    for (int i = 1; i < count; i++)
        given[i - 1] = atoi(words[i]);
    npu_preparation how = {given[0], given[1], given[2], given[3], given[4]};
    npu_port port = {.tensor = {"x", 4, {given[5], given[6], given[7], given[8]}, 0}};
    port.tensor.count = (size_t)(given[5] * given[6] * given[7] * given[8]);
    port.channel_axis = given[9];
    uint8_t *pixels = malloc((size_t)given[14]);
    npu_frame frame = {given[10], given[11], given[12], pixels, (size_t)given[13], NULL};
    npu_view view = npu_plain_view(malloc(port.tensor.count), NPU_UINT8);
    npu_picture picture;
    npu_picture_open(&picture, &how, &port, &view);

    /* After another frame, so that nothing may be left over from that. */
    npu_frame other = {NPU_GREY, 1, 1, pixels, 0, NULL};
    int failed = !fread(pixels, (size_t)given[14], 1, stdin) ||
                 npu_picture_fill(&picture, &other) || npu_picture_fill(&picture, &frame);
    if (failed)
        fputs(npu_error(), stderr);
    else
        fwrite(view.data, 1, port.tensor.count, stdout);
    npu_picture_close(&picture);
    free(view.data);
    free(pixels);
    return failed;
}
