/* Reading PPM and PGM pictures, raw NV12 frames, and numpy's files. */
#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

static const char NUMPY[] = "\x93NUMPY";

const char *joined(const char *folder, const char *name)
{
    static char path[8192];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

uint32_t crc32_of(const uint8_t *bytes, size_t size)
{
    uint32_t table[256], crc = 0xffffffff;
    for (uint32_t i = 0; i < 256; i++) {
        table[i] = i;
        for (int bit = 0; bit < 8; bit++)
            table[i] = table[i] >> 1 ^ (table[i] & 1 ? 0xedb88320 : 0);
    }
    for (size_t i = 0; i < size; i++)
        crc = table[(crc ^ bytes[i]) & 255] ^ crc >> 8;
    return ~crc;
}

static size_t two_bytes(const uint8_t *bytes)
{
    return bytes[0] | (size_t)bytes[1] << 8;
}

static int read_type(const char *header, npu_type *type)
{
    static const struct {
        const char *code;
        npu_type type;
    } TYPES[] = {
        {"'<f4'", NPU_FLOAT32}, {"'<f2'", NPU_FLOAT16}, {"'<f8'", NPU_FLOAT64},
        {"'|i1'", NPU_INT8},    {"'|u1'", NPU_UINT8},   {"'|b1'", NPU_UINT8},
        {"'<i2'", NPU_INT16},   {"'<u2'", NPU_UINT16},  {"'<i4'", NPU_INT32},
        {"'<u4'", NPU_UINT32},  {"'<i8'", NPU_INT64},
    };
    for (size_t i = 0; i < sizeof TYPES / sizeof *TYPES; i++) {
        *type = TYPES[i].type;
        if (strstr(header, TYPES[i].code))
            return 1;
    }
    return 0;
}

/* Returns how many bytes the array takes up, or 0. */
static size_t parse_array(const uint8_t *bytes, size_t size, array *read)
{
    char header[512] = "", *shape;
    npu_type type;
    if (size < 10 || memcmp(bytes, NUMPY, 6) || bytes[6] != 1)
        return 0;
    size_t length = two_bytes(bytes + 8), start = 10 + length;
    if (start > size || length >= sizeof header)
        return 0;
    memcpy(header, bytes + 10, length);
    if (!read_type(header, &type) || strstr(header, "True") || !(shape = strchr(header, '(')))
        return 0;
    npu_tensor *tensor = &read->tensor;
    size_t room = (size - start) / npu_type_size(type);
    *tensor = (npu_tensor){.count = 1};
    for (shape++; isdigit((unsigned char)*shape); shape += strspn(shape, ", ")) {
        unsigned long side = strtoul(shape, &shape, 10);
        if (tensor->rank == 8 || !side || side > room / tensor->count)
            return 0;
        tensor->shape[tensor->rank++] = (int)side;
        tensor->count *= side;
    }
    size_t used = tensor->count * npu_type_size(type);
    if (!room || !(read->view = npu_plain_view(npu_allocate(used, 1), type)).data)
        return 0;
    memcpy(read->view.data, bytes + start, used);
    return start + used;
}

array *read_arrays(const char *path, int count)
{
    size_t size, place = 0;
    uint8_t *bytes = npu_read_file(path, &size);
    array *arrays = bytes ? npu_allocate((size_t)count, sizeof *arrays) : NULL;
    for (int i = 0; arrays && i < count; i++) {
        size_t used = 0;
        if (size - place > 30) /* A member's header, its name and its extras. */
            place += 30 + two_bytes(bytes + place + 26) + two_bytes(bytes + place + 28);
        if (place < size)
            used = parse_array(bytes + place, size - place, &arrays[i]);
        place += used;
        if (!used) {
            npu_fail("%s is damaged.", path);
            free_arrays(arrays, count);
            arrays = NULL;
        }
    }
    free(bytes);
    return arrays;
}

void free_arrays(array *arrays, int count)
{
    for (int i = 0; arrays && i < count; i++)
        free(arrays[i].view.data);
    free(arrays);
}

int holds_bytes(const array *values)
{
    for (size_t i = 0; i < values->tensor.count; i++) {
        double value = npu_load(&values->view, i);
        if (!(value >= 0 && value <= 255 && value == rint(value)))
            return 0;
    }
    return 1;
}

/* The next number of a PPM's header, past spaces and comments. */
static long header_number(char **place)
{
    while (isspace((unsigned char)**place) || **place == '#')
        *place += **place == '#' ? strcspn(*place, "\n") : 1;
    long number = strtol(*place, place, 10);
    return number > 0 && number <= 65535 ? number : 0;
}

static int parse_picture(source *read, size_t size)
{
    char *place = (char *)read->bytes + 2;
    npu_frame *frame = &read->frame;
    frame->format = read->bytes[1] == '6' ? NPU_RGB : NPU_GREY;
    frame->width = (int)header_number(&place);
    frame->height = (int)header_number(&place);
    if (header_number(&place) != 255 || !frame->width || !frame->height || !*place)
        return npu_fail("%s is no PPM of 8 bits. Save it with a maximum of 255.", read->path);
    uint64_t needed = (uint64_t)frame->width * (uint64_t)frame->height * (frame->format ? 1 : 3);
    size_t left = size - (size_t)((uint8_t *)place + 1 - read->bytes);
    if (needed > left)
        return npu_fail("%s is cut short: it has too few pixels for %dx%d.", read->path,
                        frame->width, frame->height);
    /* A header that was written as text on Windows ends in two bytes. */
    int has_return = left > needed && place[0] == '\r' && place[1] == '\n';
    frame->pixels = (uint8_t *)place + 1 + has_return;
    read->frame_count = 1;
    return 0;
}

static int parse_frames(source *read, size_t size, const int nv12[2])
{
    uint64_t each = (uint64_t)nv12[0] * (uint64_t)nv12[1] * 3 / 2;
    if (!size || size % each)
        return npu_fail("%s has %zu bytes, but an NV12 frame of %dx%d has %.0f. Check --nv12.",
                        read->path, size, nv12[0], nv12[1], (double)each);
    read->frame = (npu_frame){NPU_NV12, nv12[0], nv12[1], read->bytes, 0, NULL};
    read->frame_bytes = (size_t)each;
    read->frame_count = (int)(size / each);
    return 0;
}

int read_source(source *read, const char *path, const int nv12[2])
{
    size_t size;
    *read = (source){.path = path};
    if (!(read->bytes = npu_read_file(path, &size)))
        return -1;
    const char *text = (const char *)read->bytes;
    if (!strncmp(text, NUMPY, 6)) {
        if (parse_array(read->bytes, size, &read->values))
            return 0;
        return npu_fail("%s is damaged, or is no array of numbers in C's order.", path);
    }
    if (nv12[0])
        return parse_frames(read, size, nv12);
    if (!strncmp(text, "P6", 2) || !strncmp(text, "P5", 2))
        return parse_picture(read, size);
    return npu_fail("%s is no binary PPM or PGM picture, and no .npy file. Convert it, or give"
                    " --nv12 WxH for raw frames.",
                    path);
}

void free_source(source *read)
{
    free(read->bytes);
    free(read->values.view.data);
}
