/*
 * routes.h - from an HTTP request to a call's method and params. docs/openapi.yaml follows the
 * table, and a test holds the two together.
 */
#pragma once

#include "base/json.h"

enum route_flow {
    FLOW_JSON,     /* the body holds params, and the answer is the result */
    FLOW_COMMAND,  /* likewise, with the streams in the answer, or before it as lines */
    FLOW_UPLOAD,   /* the body is the call's input */
    FLOW_DOWNLOAD, /* stream 1 is the answer's body */
};

struct route {
    const char *verb;
    const char *path; /* a segment in braces is the param of that name; {ids} is a list of one */
    const char *method;
    enum route_flow flow;
    const char *media_type; /* of a download */
};

/* Ends in a row of zeros. */
extern const struct route routes[];

/*
 * The route of a path as it was sent, which may be NULL. What its segments name is set in params.
 * If there is none, `allowed` is given the verbs that the path does have.
 */
const struct route *route_find(const char *verb, const char *path, json_object *params,
                               GString *allowed);
/* Each adds to params, in which a name may come only once. The query may be NULL. */
bool route_read_query(const char *query, json_object *params, struct error *err);
bool route_read_body(const char *text, size_t length, json_object *params, struct error *err);
