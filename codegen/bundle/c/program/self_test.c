/* Whether this machine prepares, computes and decodes as npuopt did. The twin of run.py's. */
#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

/* A board may round in its own way, but by no more than this many times what the simulator does. */
enum { MARGIN = 3 };
enum { LEAST_CHANNEL = 32 }; /* Elements. The error of a smaller slice is mostly chance. */

/* An output: from this machine, from the simulator, and in exact floats. */
typedef struct {
    const npu_view *got, *stored, *exact;
    const npu_port *port;
    double tolerance, least;
} comparison;

/* The error over what is allowed, in one of `count` slices whose elements come in runs. */
static double slice_excess(const comparison *of, size_t slice, size_t count, size_t run)
{
    double error = 0, rounding = 0, scale = 0, size = (double)(of->port->tensor.count / count);
    for (size_t start = slice * run; start < of->port->tensor.count; start += count * run) {
        for (size_t i = start; i < start + run; i++) {
            double stored = npu_load(of->stored, i), exact = npu_load(of->exact, i);
            if (!isfinite(stored) || !isfinite(exact))
                continue;
            error += pow(npu_load(of->got, npu_offset(of->got, i)) - stored, 2);
            rounding += pow(exact - stored, 2);
            scale += stored * stored;
        }
    }
    double allowed = MARGIN * sqrt(rounding / size) + of->tolerance * sqrt(scale / size) +
                     of->port->step / 2 + of->least + 1e-30;
    return isfinite(error) ? sqrt(error / size) / allowed : INFINITY;
}

/* Each channel is judged alone too, since a detector's boxes would drown its scores. */
static double excess(comparison of)
{
    const npu_tensor *tensor = &of.port->tensor;
    for (size_t i = 0; i < tensor->count; i++)
        if (isfinite(npu_load(of.stored, i)))
            of.least = fmax(of.least, 1e-3 * of.tolerance * fabs(npu_load(of.stored, i)));
    double worst = slice_excess(&of, 0, 1, tensor->count);
    size_t run = tensor->count;
    for (int axis = 0; axis < tensor->rank; axis++) {
        size_t count = (size_t)tensor->shape[axis];
        int is_judged = axis && (axis == 1 || axis == tensor->rank - 1);
        run /= count;
        for (size_t i = 0; is_judged && tensor->count >= LEAST_CHANNEL * count && i < count; i++)
            worst = fmax(worst, slice_excess(&of, i, count, run));
    }
    return worst;
}

static int verdict(int agrees)
{
    fputs(agrees ? "agrees      " : "DIFFERS     ", said);
    return !agrees;
}

static int fails(const char *what)
{
    fprintf(said, "FAILS       %s: %s\n", what, npu_error());
    return 1;
}

static int test_file(const char *folder, const npu_part *part)
{
    size_t size;
    uint8_t *bytes = npu_read_file(joined(folder, part->file), &size);
    int is_intact = bytes && crc32_of(bytes, size) == part->crc;
    free(bytes);
    if (!is_intact)
        fprintf(said, "CHANGED     %s is missing, or is not the file that was checked\n",
                part->file);
    return !is_intact;
}

static int test_preparation(const char *folder, const npu_port *port)
{
    const int no_size[2] = {0};
    npu_port unscaled = *port;
    unscaled.mean = NULL;
    source test;
    npu_view view = npu_plain_view(npu_allocate(port->tensor.count, 1), NPU_UINT8);
    npu_picture *picture = npu_allocate(1, sizeof *picture);
    int failed = read_source(&test, joined(folder, npu_this_bundle.test_picture), no_size);
    if (!failed && view.data && picture) {
        npu_picture_open(picture, &npu_this_bundle.preparation, &unscaled, &view);
        failed = npu_picture_fill(picture, &test.frame);
        npu_picture_close(picture);
    }
    if (failed || !view.data || !picture) {
        failed = fails("the preparation");
    } else {
        failed = verdict(crc32_of(view.data, port->tensor.count) == port->prepared_crc);
        fprintf(said, "the preparation of '%s'\n", port->tensor.name);
    }
    free_source(&test);
    free(view.data);
    free(picture);
    return failed;
}

/* Equal up to the line's end, but for the last digits of numbers. */
static int is_same_json(char *a, char *b)
{
    while (*a && *b && *b != '\n') {
        if (isdigit((unsigned char)a[*a == '-']) && isdigit((unsigned char)b[*b == '-'])) {
            double x = strtod(a, &a), y = strtod(b, &b);
            if (fabs(x - y) > 1e-3 + 1e-4 * fabs(y))
                return 0;
        } else if (*a++ != *b++) {
            return 0;
        }
    }
    return !*a && (!*b || *b == '\n');
}

/* `lines` has an answer on each. Scores that differ in the last bit may change places. */
static int are_the_answers(const npu_part *part, const npu_answer *answers, int count, char *lines)
{
    int expected = 0, matched = 0;
    for (char *end = lines; (end = strchr(end, '\n')); end++)
        expected++;
    for (int i = 0; i < count; i++) {
        size_t room = npu_write_json(part, &answers[i], 1, NULL, 0) + 1;
        char *text = npu_allocate(room, 1), *line = lines;
        if (text)
            npu_write_json(part, &answers[i], 1, text, room);
        while (text && strchr(line, '\n') && !is_same_json(text, line))
            line = strchr(line, '\n') + 1;
        matched += text && strchr(line, '\n');
        free(text);
    }
    return matched == count && count == expected;
}

static int test_decoder(const char *folder, const npu_part *part, const array *stored)
{
    size_t size;
    npu_decoding decoding = {0};
    char *lines = (char *)npu_read_file(joined(folder, part->answers), &size);
    npu_view *views = npu_allocate((size_t)part->output_count, sizeof *views);
    int count = -1, failed;
    for (int i = 0; views && i < part->output_count; i++)
        views[i] = stored[i].view;
    if (lines && views && !npu_decoding_open(&decoding, part, views, part->test_threshold, 0))
        count = npu_decode(&decoding, (npu_mapping){{1, 1}, {0, 0}, {0, 0}});
    if (count < 0) {
        failed = fails("the decoder");
    } else {
        failed = verdict(are_the_answers(part, decoding.answers, count, lines));
        fprintf(said, "the decoder, on %d answers\n", count);
    }
    npu_decoding_close(&decoding);
    free(views);
    free(lines);
    return failed;
}

/* `arrays` has the inputs, the simulator's outputs, and the exact ones. */
static int test_outputs(const char *folder, npu_options options, const npu_part *part,
                        const array *arrays)
{
    for (int i = 0; i < part->input_count; i++)
        options.floats |= !holds_bytes(&arrays[i]);
    npu_model *model = npu_open(folder, &options);
    if (!model)
        return -1;
    int failed = 0, culprit = 0;
    for (int i = 0; i < part->input_count; i++)
        failed = failed || npu_write_input(model, i, &arrays[i].view);
    if (failed || npu_run(model)) {
        npu_close(model);
        return fails(part->file);
    }
    double worst = 0;
    const array *stored = arrays + part->input_count, *exact = stored + part->output_count;
    for (int i = 0; i < part->output_count; i++) {
        double found = excess((comparison){&model->context.outputs[i], &stored[i].view,
                                           &exact[i].view, &part->outputs[i], part->tolerance, 0});
        culprit = found > worst ? i : culprit;
        worst = fmax(worst, found);
    }
    npu_close(model);
    failed = verdict(worst <= 1);
    fprintf(said, "%s against %s: '%s' is off by %.2g times what rounding allows\n", part->file,
            part->reference, part->outputs[culprit].tensor.name, worst);
    return failed;
}

static int fits(const npu_part *part, const array *arrays)
{
    for (int i = 0; i < part->input_count + 2 * part->output_count; i++) {
        int output = (i - part->input_count) % part->output_count;
        const npu_port *port = i < part->input_count ? &part->inputs[i] : &part->outputs[output];
        if (arrays[i].tensor.count != port->tensor.count)
            return !npu_fail("%s is from another bundle.", part->sample);
    }
    return 1;
}

static int test_part(const char *folder, npu_options options)
{
    const npu_part *part = &npu_this_bundle.sizes[options.size].parts[options.part];
    int failed = test_file(folder, part), count = part->input_count + 2 * part->output_count;
    int is_changed = failed; /* A runtime may crash on such a file. */
    for (int i = 0; i < part->input_count; i++)
        if (part->inputs[i].is_picture)
            failed |= test_preparation(folder, &part->inputs[i]);
    if (!part->sample) {
        fprintf(said, "not tested  %s: onnxruntime gave no fixed result for it\n", part->file);
        return failed;
    }
    array *arrays = read_arrays(joined(folder, part->sample), count);
    if (!arrays || !fits(part, arrays)) {
        failed = fails(part->file);
    } else {
        if (part->answers)
            failed |= test_decoder(folder, part, arrays + count - part->output_count);
        int status = is_changed ? 1 : test_outputs(folder, options, part, arrays);
        failed = status < 0 ? -1 : failed | status;
    }
    free_arrays(arrays, count);
    return failed;
}

int self_test(const char *folder)
{
    int failed = 0;
    for (int size = 0; size < npu_this_bundle.size_count; size++) {
        for (int part = 0; part < npu_this_bundle.sizes[size].part_count; part++) {
            int status = test_part(folder, (npu_options){.size = size, .part = part});
            if (status < 0)
                return -1;
            failed |= status;
        }
    }
    fprintf(said, "The self-test %s.\n", failed ? "FAILED" : "passed");
    return failed;
}
