#include "spec/gpu_catalogue.h"

#include "spec/type.h"

#define WORD_SEPARATORS " -_().,/"

struct gpu {
    const char *names[4]; /* its own, and then others, as a request would have them */
    int memory_gb;        /* the least that it is sold with, */
    int larger_gb;        /* and what it has if its name says so */
    bool arm;
};

static const struct gpu catalogue[] = {
    { { "GB300" }, 288, .arm = true },
    { { "GB200" }, 192, .arm = true },
    { { "GH200" }, 96, 144, .arm = true },
    { { "B300" }, 288 },
    { { "B200" }, 180 },
    { { "H200" }, 141 },
    { { "H100" }, 80, 94 },
    { { "A100" }, 40, 80 },
    { { "A40" }, 48 },
    { { "A30" }, 24 },
    { { "A16" }, 16 },
    { { "A10G" }, 24 },
    { { "A10" }, 24 },
    { { "L40S" }, 48 },
    { { "L40" }, 48 },
    { { "L4" }, 24 },
    { { "V100" }, 16, 32 },
    { { "P100" }, 16 },
    { { "T4G" }, 16, .arm = true },
    { { "T4" }, 16 },
    { { "RTXPRO6000", "PRO6000", "RTX6000PRO" }, 96 },
    { { "RTX6000ADA", "6000ADA" }, 48 },
    { { "RTX5000ADA", "5000ADA" }, 32 },
    { { "RTX4000ADA", "4000ADA" }, 20 },
    { { "RTX2000ADA", "2000ADA" }, 16 },
    { { "RTXA6000", "A6000" }, 48 },
    { { "RTXA5000", "A5000" }, 24 },
    { { "RTXA4500", "A4500" }, 20 },
    { { "RTXA4000", "A4000" }, 16 },
    { { "RTX6000", "QUADRORTX6000" }, 24 },
    { { "RTX5090" }, 32 },
    { { "RTX5080" }, 16 },
    { { "RTX4090" }, 24 },
    { { "RTX4080" }, 16 },
    { { "RTX3090" }, 24 },
    { { "MI355X" }, 288 },
    { { "MI350X" }, 288 },
    { { "MI325X" }, 256 },
    { { "MI300X" }, 192 },
};

/* They make another product of the words before them. */
static const char *const editions[] = { "PRO", "ADA", "TI", "SUPER", NULL };

/* Whether whole words from the first on, with others left out between them, spell what is wanted.
 */
static bool words_spell(char *const *words, const char *wanted)
{
    for (; *words; words++) {
        if (**words && g_str_has_prefix(wanted, *words))
            wanted += strlen(*words);
        else if (word_index(*words, editions) >= 0)
            return false;
    }
    return !*wanted;
}

static bool model_matches(char *const *words, const char *wanted)
{
    for (; *words; words++)
        if (**words && g_str_has_prefix(wanted, *words) && words_spell(words, wanted))
            return true;
    return false;
}

static char **spelling_words(const char *spelling)
{
    g_autofree char *upper = g_ascii_strup(spelling ? spelling : "", -1);

    return g_strsplit_set(upper, WORD_SEPARATORS, -1);
}

static const struct gpu *catalogue_find(char *const *words)
{
    for (size_t i = 0; i < G_N_ELEMENTS(catalogue); i++)
        for (const char *const *name = catalogue[i].names; *name; name++)
            if (model_matches(words, *name))
                return &catalogue[i];
    return NULL;
}

static bool words_hold(char *const *words, const char *prefix)
{
    for (; *words; words++)
        if (g_str_has_prefix(*words, prefix))
            return true;
    return false;
}

static const char *words_form(char *const *words)
{
    if (words_hold(words, "SXM") || words_hold(words, "HBM3"))
        return "SXM";
    if (words_hold(words, "PCIE"))
        return "PCIe";
    return g_strv_contains((const char *const *)words, "NVL") ? "NVL" : NULL;
}

/* The NVL form of a model is its larger one. */
static bool is_larger(const struct gpu *gpu, const char *spelling)
{
    g_autofree char *pattern = g_strdup_printf("(?<![0-9])%d ?G|NVL(?!ink)", gpu->larger_gb);

    return gpu->larger_gb &&
           g_regex_match_simple(pattern, spelling, G_REGEX_CASELESS | G_REGEX_RAW, 0);
}

char *gpu_identify(const char *spelling, int64_t *memory_mib)
{
    g_auto(GStrv) words = spelling_words(spelling);
    const struct gpu *gpu = catalogue_find(words);

    if (!gpu)
        return g_strdup(spelling);
    if (*memory_mib <= 0)
        *memory_mib = (is_larger(gpu, spelling) ? gpu->larger_gb : gpu->memory_gb) * 1024;
    return g_strjoin("-", gpu->names[0], words_form(words), NULL);
}

bool gpu_is_model(const char *spelling, const char *model)
{
    g_auto(GStrv) words = spelling_words(spelling);
    const struct gpu *gpu = catalogue_find(words);

    return model_matches(words, model) || (gpu && g_strv_contains(gpu->names, model));
}

bool gpu_needs_arm(const char *spelling)
{
    g_auto(GStrv) words = spelling_words(spelling);
    const struct gpu *gpu = catalogue_find(words);

    return gpu && gpu->arm;
}
