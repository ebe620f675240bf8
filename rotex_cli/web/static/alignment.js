// Alignments map the viewer's right image onto its left: {text, matrix}, or {text, angle, scale}.

import { CommandRequest } from "./client.js";
import { showErrorToast } from "./messages.js";

export function formatPose({ angle, scale, mirrored, perspective }) {
  const parts = [`rotated ${Math.round(angle) % 360}°`, `${scale.toFixed(2)}×`, mirrored && "mirrored", perspective && "tilted"];
  return parts.filter(Boolean).join(", ");
}

/** Return the homography from the unit square to four corners, by Heckbert's closed form. */
function computeHomography([[x0, y0], [x1, y1], [x2, y2], [x3, y3]]) {
  const [sx, sy] = [x0 - x1 + x2 - x3, y0 - y1 + y2 - y3];
  const determinant = (x1 - x2) * (y3 - y2) - (x3 - x2) * (y1 - y2);
  const g = (sx * (y3 - y2) - sy * (x3 - x2)) / determinant, h = (sy * (x1 - x2) - sx * (y1 - y2)) / determinant;
  return new DOMMatrix([
    x1 - x0 + g * x1, y1 - y0 + g * y1, 0, g,
    x3 - x0 + h * x3, y3 - y0 + h * y3, 0, h,
    0, 0, 1, 0,
    x0, y0, 0, 1,
  ]);
}

export function alignCorners(rightCorners, leftCorners) {
  return { text: "Align", matrix: computeHomography(leftCorners).multiply(computeHomography(rightCorners).inverse()) };
}

export function transformPoint(matrix, [x, y]) {
  const point = new DOMPoint(x, y).matrixTransform(matrix);
  return [point.x / point.w, point.y / point.w];
}

/** Return the rotation and scale that `query --angles` reports for one pair, or null if a file is unreadable. */
export async function alignOrientations(query, match, options, signal) {
  if (!match) return null;
  const request = new CommandRequest("query", { ...options, image: query.id, among: match.id, angles: true, n: 1 });
  const { rows, warnings } = await request.fetchPage({}, signal);
  const [{ angle = null, period, zoom: scale } = {}] = rows;
  if (angle === null && warnings.length) {
    showErrorToast(warnings.join("\n"));
    return null;
  }
  const shortestAngle = angle > period / 2 ? angle - period : angle;
  const parts = [angle === null ? "no common direction" : `${Math.round(shortestAngle)}°`, scale && scale !== 1 && `${scale}×`];
  return { text: `Align orientations (${parts.filter(Boolean).join(", ")})`, angle: shortestAngle ?? 0, scale };
}
