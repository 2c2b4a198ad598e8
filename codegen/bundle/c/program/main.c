/* The program `run`. It exits 0, or 1 if the self-test fails, or 2 if it cannot run. */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../json.h"
#include "program.h"

static const char USAGE[] =
    "usage: run FILE... [options]\n"
    "A file is a binary PPM or PGM picture, a .npy array, or raw frames. Give one for each input,\n"
    "and more for further runs.\n"
    "  --nv12 WxH         the files hold NV12 frames of this size\n"
    "  --json             print each run's answers as one line of JSON\n"
    "  --threshold T      the least score of a box\n"
    "  --iou T            the overlap above which NMS drops a box\n"
    "  --size N           which of the bundle's sizes, from 0\n"
    "  --contexts N       run the frames in a pool of so many contexts\n"
    "  --self-test        compare this board with the simulator\n"
    "  --benchmark        time each step, in one context and in a pool\n"
    "  --frames N         how many frames to time (50)\n"
    "  -o OUT.json        where to save the benchmark (benchmark.json)\n"
    "  --bundle FOLDER    the bundle, if this program is not inside it\n";
enum { SHOWN_NUMBERS = 10 };

FILE *said;

typedef struct {
    benchmark_plan plan;
    int nv12[2], as_json, tests, times, helps, has_size;
    const char **paths;
    source *sources;
    int count;
} command;

static int read_number(const char *flag, const char *text, double low, double high, double *value)
{
    char *end;
    *value = strtod(text, &end);
    if (*text && !*end && *value >= low && *value <= high && (high <= 1 || *value == rint(*value)))
        return 0;
    *value = 0;
    return npu_fail("%s takes a number from %g to %g, not '%s'.", flag, low, high, text);
}

static int read_frame_size(const char *text, int size[2])
{
    char rest;
    if (sscanf(text, "%5d%*1[xX]%5d%c", size, size + 1, &rest) == 2 && size[0] > 0 && size[1] > 0 &&
        size[0] % 2 == 0 && size[1] % 2 == 0)
        return 0;
    return npu_fail("--nv12 takes an even width and height, such as 1920x1080, not '%s'.", text);
}

static int read_option(command *asked, const char *flag, const char *text)
{
    benchmark_plan *plan = &asked->plan;
    double number = 0;
    int status = 0;
    if (!strcmp(flag, "--nv12")) {
        status = read_frame_size(text, asked->nv12);
    } else if (!strcmp(flag, "--threshold") || !strcmp(flag, "--iou")) {
        status = read_number(flag, text, 0, 1, &number);
        /* To the library, 0 means the bundle's own. */
        *(flag[2] == 't' ? &plan->options.threshold : &plan->options.iou) =
            fmaxf((float)number, 1e-30f);
    } else if (!strcmp(flag, "--size")) {
        status = read_number(flag, text, 0, npu_this_bundle.size_count - 1, &number);
        plan->options.size = (int)number;
        asked->has_size = 1;
    } else if (!strcmp(flag, "--contexts") || !strcmp(flag, "--frames")) {
        status = read_number(flag, text, 1, 100000, &number);
        *(flag[2] == 'c' ? &plan->contexts : &plan->frames) = (int)number;
    } else if (!strcmp(flag, "-o") || !strcmp(flag, "--bundle")) {
        *(flag[1] == 'o' ? &plan->file : &plan->folder) = text;
        status = *text ? 0 : npu_fail("%s takes a path.", flag);
    } else {
        status = npu_fail("There is no option %s. See --help.", flag);
    }
    return status;
}

static int read_command(command *asked, char **words)
{
    for (; *words; words++) {
        if (!strcmp(*words, "--json"))
            asked->as_json = 1;
        else if (!strcmp(*words, "--self-test"))
            asked->tests = 1;
        else if (!strcmp(*words, "--benchmark"))
            asked->times = 1;
        else if (!strcmp(*words, "--help") || !strcmp(*words, "-h"))
            asked->helps = 1;
        else if (**words != '-')
            asked->paths[asked->count++] = *words;
        else if (read_option(asked, words[0], words[1] ? words[1] : ""))
            return -1;
        else
            words++;
    }
    if (asked->plan.file && !asked->times)
        return npu_fail("-o names the file of --benchmark. For answers, redirect --json.");
    return 0;
}

/* The nearest folder above this program that has a manifest. */
static const char *own_bundle(void)
{
    static char folder[4096];
    if (readlink("/proc/self/exe", folder, sizeof folder - 1) < 0)
        *folder = 0;
    for (char *slash; (slash = strrchr(folder, '/'));) {
        *slash = 0;
        if (!access(joined(folder, "manifest.json"), F_OK))
            return folder;
    }
    npu_fail("This program is not inside its bundle. Give the folder with --bundle.");
    return NULL;
}

static int is_same_shape(const npu_tensor *a, const npu_tensor *b)
{
    return a->rank == b->rank && !memcmp(a->shape, b->shape, (size_t)a->rank * sizeof(int));
}

/* An array gets the size that has its shape, and a picture the smallest that shrinks it least. */
static int size_for(const source *first)
{
    int best = 0;
    double least = INFINITY, fewest = INFINITY;
    for (int i = 0; i < npu_this_bundle.size_count; i++) {
        const npu_part *part = npu_this_bundle.sizes[i].parts;
        const npu_port *port = part->inputs;
        while (port->is_state && port + 1 < part->inputs + part->input_count)
            port++;
        const int *end = port->tensor.shape + port->tensor.rank;
        double misfit = is_same_shape(&first->values.tensor, &port->tensor) ? 0 : INFINITY;
        if (first->frame_count && port->is_picture) {
            end -= port->channel_axis == port->tensor.rank - 1;
            misfit = fmax(1, fmax((double)first->frame.width / end[-1],
                                  (double)first->frame.height / end[-2]));
        }
        if (misfit < least || (misfit == least && (double)port->tensor.count < fewest)) {
            best = i;
            least = misfit;
            fewest = (double)port->tensor.count;
        }
    }
    return best;
}

static void print_shape(const npu_tensor *tensor, char *text, size_t room)
{
    npu_writer out = {text, room, 0};
    npu_put(&out, "[");
    for (int axis = 0; axis < tensor->rank; axis++)
        npu_put_number(&out, axis ? ", " : "", tensor->shape[axis]);
    npu_put(&out, "]");
}

static void print_tensors(const npu_model *model, int as_json)
{
    char text[1024];
    const npu_tensor *tensor;
    for (int i = 0; (tensor = npu_output(model, i)); i++) {
        npu_writer out = {text, sizeof text, 0};
        npu_put_string(&out,
                       !as_json ? ""
                       : i      ? ", {\"output\": "
                                : "[{\"output\": ",
                       tensor->name);
        fprintf(said, as_json ? "%s, \"shape\": " : "%s: ", text);
        print_shape(tensor, text, sizeof text);
        fprintf(said, as_json ? "%s, \"values\": [" : "%s\n[", text);
        for (size_t j = 0; j < tensor->count && (as_json || j < SHOWN_NUMBERS); j++) {
            out.length = 0;
            npu_put_number(&out, j ? ", " : "", npu_value(&model->context.outputs[i], j));
            fputs(text, said);
        }
        fputs(as_json ? "]}" : tensor->count > SHOWN_NUMBERS ? ", ...]\n" : "]\n", said);
    }
    fputs(as_json ? "]\n" : "", said);
}

static int print_result(npu_model *model, int as_json)
{
    const npu_answer *answers;
    if (!model->part->decoder_count) {
        print_tensors(model, as_json);
        return 0;
    }
    int count = npu_get_answers(model, &answers);
    size_t room = count < 0 ? 0 : npu_json(model, answers, count, NULL, 0) + 1;
    char *text = count < 0 ? NULL : npu_allocate(room, 1);
    if (!text)
        return -1;
    for (int i = 0; !as_json && i < count; i++) {
        size_t length = npu_json(model, answers + i, 1, text, room);
        fprintf(said, "%.*s\n", (int)length - 4, text + 2); /* Without the brackets. */
    }
    npu_json(model, answers, count, text, room);
    if (as_json || !count)
        fprintf(said, "%s\n", as_json ? text : "Nothing was found.");
    free(text);
    return 0;
}

static npu_frame nth_frame(const source *file, int index)
{
    npu_frame frame = file->frame;
    frame.pixels += (size_t)index * file->frame_bytes;
    return frame;
}

static int give(npu_model *model, int input, const source *file, int index)
{
    char wanted[128], given[128];
    if (file->frame_count) {
        npu_frame frame = nth_frame(file, index);
        return npu_set_frame(model, input, &frame);
    }
    const npu_tensor *tensor = npu_input(model, input);
    if (is_same_shape(tensor, &file->values.tensor) ||
        tensor->count * file->values.tensor.count == 1)
        return npu_set_input(model, input, file->values.view.data, file->values.view.type);
    print_shape(tensor, wanted, sizeof wanted);
    print_shape(&file->values.tensor, given, sizeof given);
    return npu_fail("'%s' takes the shape %s, not %s.", tensor->name, wanted, given);
}

static int run_in_turn(const command *asked, npu_model *model)
{
    int inputs = 0;
    while (npu_input(model, inputs))
        inputs++;
    if (!inputs || asked->count % inputs)
        return npu_fail("Give one file for each of the model's %d inputs.", inputs);
    for (const source *files = asked->sources; files < asked->sources + asked->count;
         files += inputs) {
        int runs = 1;
        for (int i = 0; i < inputs; i++)
            runs = files[i].frame_count > runs ? files[i].frame_count : runs;
        for (int i = 0; i < inputs; i++)
            if (files[i].frame_count && files[i].frame_count != runs)
                return npu_fail("%s has %d frames, and another file has %d.", files[i].path,
                                files[i].frame_count, runs);
        for (int run = 0; run < runs; run++) {
            for (int i = 0; i < inputs; i++)
                if (give(model, i, &files[i], run))
                    return -1;
            if (npu_run(model) || print_result(model, asked->as_json))
                return -1;
        }
    }
    return 0;
}

static int print_next(npu_pool *pool, int as_json)
{
    npu_model *done = npu_pool_next(pool);
    return done ? print_result(done, as_json) : -1;
}

static int run_in_pool(const command *asked, npu_pool *pool)
{
    for (const source *file = asked->sources; file < asked->sources + asked->count; file++) {
        if (!file->frame_count)
            return npu_fail("%s is an array, and a pool takes frames.", file->path);
        for (int i = 0; i < file->frame_count; i++) {
            npu_frame frame = nth_frame(file, i);
            if ((!npu_pool_room(pool) && print_next(pool, asked->as_json)) ||
                npu_pool_submit(pool, &frame))
                return -1;
        }
    }
    while (npu_pool_room(pool) < asked->plan.contexts)
        if (print_next(pool, asked->as_json))
            return -1;
    return 0;
}

static int run_files(const command *asked)
{
    const benchmark_plan *plan = &asked->plan;
    const npu_part *part = npu_this_bundle.sizes[plan->options.size].parts;
    int status;
    if (!part->decoder_count)
        fprintf(stderr, "%s These are the compiled file's raw outputs.\n", part->why_no_answers);
    if (plan->contexts) {
        npu_pool *pool = npu_pool_open(plan->folder, &plan->options, plan->contexts);
        status = pool ? run_in_pool(asked, pool) : -1;
        npu_pool_close(pool);
    } else {
        npu_model *model = npu_open(plan->folder, &plan->options);
        status = model ? run_in_turn(asked, model) : -1;
        npu_close(model);
    }
    return status;
}

static int obey(command *asked)
{
    benchmark_plan *plan = &asked->plan;
    if (asked->helps)
        return fputs(USAGE, said) < 0;
    if (!asked->count && !asked->tests && !asked->times)
        return npu_fail("Give a file, --self-test or --benchmark. See --help.");
    if (!plan->folder && !(plan->folder = own_bundle()))
        return -1;
    for (int i = 0; i < asked->count; i++) {
        source *file = &asked->sources[i];
        if (read_source(file, asked->paths[i], asked->nv12))
            return -1;
        plan->options.floats |= !file->frame_count && !holds_bytes(&file->values);
    }
    if (asked->count && !asked->has_size)
        plan->options.size = size_for(asked->sources);
    int status = asked->tests ? self_test(plan->folder) : 0;
    if (status || !asked->times)
        return status || !asked->count ? status : run_files(asked);
    if (asked->count > 1 || (asked->count && !asked->sources->frame_count))
        return npu_fail("--benchmark takes one picture, or none.");
    plan->picture = asked->count ? asked->sources : NULL;
    plan->file = plan->file ? plan->file : "benchmark.json";
    return benchmark(plan);
}

int main(int count, char **words)
{
    command asked = {.plan.frames = 50};
    said = fdopen(dup(STDOUT_FILENO), "w");
    if (!said)
        return 2;
    setvbuf(said, NULL, _IOLBF, 0);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    asked.paths = npu_allocate((size_t)count, sizeof *asked.paths);
    asked.sources = npu_allocate((size_t)count, sizeof *asked.sources);
    int status =
        asked.paths && asked.sources && !read_command(&asked, words + 1) ? obey(&asked) : -1;
    if (fclose(said) && !status)
        status = npu_fail("Cannot write the output.");
    fflush(stdout);
    if (status < 0)
        fprintf(stderr, "%s\n", npu_error());
    for (int i = 0; i < asked.count; i++)
        free_source(&asked.sources[i]);
    free(asked.sources);
    free(asked.paths);
    return status < 0 ? 2 : status;
}
