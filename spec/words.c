/*
 * words.c - which word was meant.
 */
#include <string.h>

#include "spec/type.h"

#define WORD_LENGTH_MAX 64

/* What other programs call our keys. Spelling would never lead from one to the other. */
static const struct synonym {
    const char *ours;
    const char *theirs[8];
} synonyms[] = {
    { "clusters", { "fleets", "resources", "node_pools" } },
    { "disk", { "disk_size", "volume_size", "storage" } },
    { "endpoint", { "url", "endpoint_url" } },
    { "env", { "envs", "environment", "env_vars" } },
    { "fabric", { "network_tier", "efa", "infiniband", "rdma" } },
    { "fallbacks", { "any_of", "ordered", "failover" } },
    { "from", { "source", "cidr", "cidr_blocks" } },
    { "gpus", { "accelerators", "accelerator", "gpu_type", "num_gpus", "resources" } },
    { "image", { "image_id", "ami" } },
    { "instance_type", { "machine_type", "instance_types", "instance", "flavor" } },
    { "jump", { "proxy_jump", "jump_host", "bastion" } },
    { "key_file", { "identity_file", "ssh_key", "key" } },
    { "labels", { "tags" } },
    { "nodes", { "num_nodes", "num_workers", "workers", "node_count", "count", "replicas" } },
    { "project", { "name" } },
    { "protect", { "prevent_destroy", "deletion_protection" } },
    { "provider", { "cloud", "infra", "backend", "backends" } },
    { "providers", { "clouds", "backends" } },
    { "setup", { "user_data", "startup_script", "init" } },
    { "spot", { "use_spot", "spot_policy", "preemptible" } },
    { "ssh", { "ssh_config" } },
    { "subnet", { "subnet_id" } },
    { "user", { "username", "ssh_user" } },
    { "wait_for_capacity", { "retry", "retry_until_up" } },
    { "zones", { "availability_zone", "availability_zones" } },
};

static int fold(char c)
{
    return c == '-' ? '_' : g_ascii_tolower(c);
}

bool word_equal(const char *a, const char *b)
{
    for (; *a && fold(*a) == fold(*b); a++)
        b++;
    return !*a && !*b;
}

int word_index(const char *word, const char *const *words)
{
    for (int i = 0; words && words[i]; i++)
        if (word_equal(word, words[i]))
            return i;
    return -1;
}

char *words_text(const char *const *words)
{
    GString *out = g_string_new(words[0]);

    for (size_t i = 1; words[0] && words[i]; i++)
        g_string_append_printf(out, "%s%s", words[i + 1] ? ", " : " or ", words[i]);
    return g_string_free(out, false);
}

/* Letters to add, drop, change or swap with their neighbour. */
static size_t word_distance(const char *a, size_t a_length, const char *b, size_t b_length)
{
    guint8 cost[WORD_LENGTH_MAX + 1][WORD_LENGTH_MAX + 1];

    for (size_t j = 0; j <= b_length; j++)
        cost[0][j] = j;
    for (size_t i = 1; i <= a_length; i++) {
        cost[i][0] = i;
        for (size_t j = 1; j <= b_length; j++) {
            int best = cost[i - 1][j - 1] + (fold(a[i - 1]) != fold(b[j - 1]));

            best = MIN(best, MIN(cost[i - 1][j], cost[i][j - 1]) + 1);
            if (i > 1 && j > 1 && fold(a[i - 1]) == fold(b[j - 2]) &&
                fold(a[i - 2]) == fold(b[j - 1]))
                best = MIN(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    }
    return cost[a_length][b_length];
}

const char *spec_nearest(const char *word, const char *const *words)
{
    size_t length = strlen(word), best = MIN(MAX(length / 3, 1), 3) + 1;
    const char *nearest = NULL;
    int same = word_index(word, words);

    if (same >= 0)
        return words[same];
    for (size_t i = 0; i < G_N_ELEMENTS(synonyms); i++)
        if (word_index(word, synonyms[i].theirs) >= 0 && word_index(synonyms[i].ours, words) >= 0)
            return words[word_index(synonyms[i].ours, words)];
    for (; length <= WORD_LENGTH_MAX && *words; words++) {
        size_t other = strlen(*words), distance;

        if (other > WORD_LENGTH_MAX || MAX(length, other) - MIN(length, other) >= best)
            continue;
        distance = word_distance(word, length, *words, other);
        if (distance < best && distance < length) {
            best = distance;
            nearest = *words;
        }
    }
    return nearest;
}
