// The reports' slice viewer. reporting/viewer.py defines the scenes and layers, and prepends the
// constant `assets`. Pages from earlier runs load this script too, so the `data-part` names of
// viewer.html are a stored format.

const INITIAL_CROSSHAIR_MM = [-6, -50, 32]; // the posterior cingulate
const CROSSHAIR_WIDTH_PIXELS = 1.2; // a line of under one pixel can miss every pixel center
const ROW_WIDTH_MM = 620; // of the three slices and their padding
const NIFTI_TYPE_FLOAT32 = 16;
const MAX_READOUT_MAP_COUNT = 2;

async function decompressBase64(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

const applyAffine = (affine, [x, y, z]) =>
  affine.slice(0, 3).map((row) => row[0] * x + row[1] * y + row[2] * z + row[3]);

const formatNumber = (value, decimalCount) => value.toFixed(decimalCount).replace("-", "−");

const isImageLayer = (layer) => "window" in layer;

const dequantizeLevel = (layer, level) => (level - 1 + layer.first) * layer.step;

// Return the level of the voxel nearest to `voxelCoordinates`, or 0 outside the volume.
function getNearestLevel({ shape, levels }, voxelCoordinates) {
  const [i, j, k] = voxelCoordinates.map(Math.round);
  const isInside = [i, j, k].every((index, axis) => index >= 0 && index < shape[axis]);
  return isInside ? levels[i + shape[0] * (j + shape[1] * k)] : 0;
}

function getDisplayValue(layer, level) {
  if (isImageLayer(layer)) return level ? dequantizeLevel(layer, level) : layer.window[0];
  // NiiVue's own threshold only fades subthreshold values, so they are set to 0.
  const value = level ? dequantizeLevel(layer, level) : 0;
  return Math.abs(value) < layer.threshold ? 0 : value;
}

function formatLayerValue(layer, voxelCoordinates) {
  const level = getNearestLevel(layer, voxelCoordinates);
  if (!level) return `${layer.title}: no value`;
  const decimalCount = Math.max(0, Math.ceil(-Math.log10(layer.step) - 1e-6));
  return `${layer.title}: ${formatNumber(dequantizeLevel(layer, level), decimalCount)} (${layer.unit})`;
}

async function createVolume(layer, affine) {
  const values = Float32Array.from(layer.levels, (level) => getDisplayValue(layer, level));
  const voxelSizes = [0, 1, 2].map((axis) => affine[axis][axis]);
  const nifti = niivue.NVImage.createNiftiArray(layer.shape, voxelSizes, affine.flat(), NIFTI_TYPE_FLOAT32, values);
  const volume = await niivue.NVImage.loadFromUrl({ url: nifti.buffer, name: "volume.nii" });
  if (!isImageLayer(layer)) {
    Object.assign(volume, { colormap: "positive", colormapNegative: "negative", opacity: 0.85 });
    volume.colormapType = niivue.COLORMAP_TYPE?.ZERO_TO_MAX_TRANSPARENT_BELOW_MIN ?? 1;
  }
  [volume.cal_min, volume.cal_max] = layer.window ?? [layer.step / 2, layer.limit];
  return volume;
}

class Viewer {
  constructor(element) {
    this.element = element;
    this.scenes = JSON.parse(this.getPart("scenes").textContent);
  }

  getPart(name) {
    return this.element.querySelector(`[data-part=${name}]`);
  }

  async start() {
    if (!document.createElement("canvas").getContext("webgl2")) {
      this.getPart("status").textContent = "The viewer requires WebGL 2, which is not enabled in this browser.";
      return;
    }
    const script = document.createElement("script");
    script.textContent = new TextDecoder().decode(await decompressBase64(assets.niivue));
    document.head.append(script);
    assets.atlas.levels = await decompressBase64(assets.atlas.bytes);
    this.getPart("panel").hidden = false;
    this.niivue = new niivue.Niivue({
      backColor: [0, 0, 0, 1],
      crosshairColor: [0.1, 0.9, 0.4, 1],
      crosshairWidth: (CROSSHAIR_WIDTH_PIXELS * ROW_WIDTH_MM) / this.getPart("canvas").parentElement.clientWidth,
      crosshairWidthUnit: "mm",
      crosshairGap: 0,
      dragAndDropEnabled: false,
      fontColor: [1, 1, 1, 1],
      fontMinPx: 18,
      multiplanarPadPixels: 14,
      isNearestInterpolation: true, // linear interpolation would color subthreshold neighbors
      isRadiologicalConvention: false,
      loadingText: "",
      logLevel: "error",
      multiplanarLayout: niivue.MULTIPLANAR_TYPE.ROW,
      multiplanarShowRender: niivue.SHOW_RENDER.NEVER,
      scrollRequiresFocus: true,
      showAllOrientationMarkers: true,
    });
    await this.niivue.attachToCanvas(this.getPart("canvas"));
    this.addColormap("positive", assets.colormap.slice(128));
    this.addColormap("negative", assets.colormap.slice(0, 128).reverse());
    this.addEventListeners();
    this.populateMenu("scene", this.scenes.map((scene) => scene.title));
    this.getPart("scene").selectedIndex = document.querySelector(":target")?.dataset.sceneIndex ?? 0;
    await this.showSelectedLayers();
    this.getPart("status").hidden = true;
  }

  addColormap(name, colors) {
    const [R, G, B] = [0, 1, 2].map((channel) => colors.map((color) => color[channel]));
    const I = colors.map((_, index) => Math.round((index * 255) / (colors.length - 1)));
    const A = I.map((intensity) => (intensity ? 255 : 0));
    this.niivue.addColormap(name, { R, G, B, I, A });
  }

  addEventListeners() {
    const canvas = this.getPart("canvas");
    this.niivue.onLocationChange = () => this.updateReadout();
    canvas.addEventListener("pointerleave", () => this.updateReadout());
    canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
      const scale = canvas.width / canvas.clientWidth;
      const fractionalPosition = this.niivue.canvasPos2frac([offsetX * scale, offsetY * scale]);
      this.updateReadout(fractionalPosition[0] >= 0 ? fractionalPosition : undefined);
    });
    let pendingUpdate = Promise.resolve();
    this.element.addEventListener("change", () => {
      pendingUpdate = pendingUpdate.then(() => this.showSelectedLayers());
    });
  }

  // Set the options of the menu `name`, and return the selected index. The selection is
  // preserved if it is among `titles`.
  populateMenu(name, titles) {
    const menu = this.getPart(name);
    const previousIndex = titles.indexOf(menu.value);
    menu.replaceChildren(...titles.map((title) => new Option(title, title)));
    menu.selectedIndex = Math.max(previousIndex, 0);
    menu.parentElement.hidden = titles.length < 2;
    return menu.selectedIndex;
  }

  async showSelectedLayers() {
    const scene = this.scenes[this.getPart("scene").selectedIndex];
    const images = scene.layers.filter(isImageLayer);
    const maps = scene.layers.filter((layer) => !isImageLayer(layer));
    const image = images[this.populateMenu("image", images.map((layer) => layer.title))];
    const map = maps[this.populateMenu("map", [...maps.map((layer) => layer.title), "None"])];
    // The readout lists all of a participant's maps, but only the selected one of a group report.
    const readoutMaps = maps.length > MAX_READOUT_MAP_COUNT ? [map] : maps;
    const readoutLayers = [image, ...readoutMaps].filter(Boolean);
    for (const layer of readoutLayers) layer.levels ??= await decompressBase64(layer.bytes);
    const visibleLayers = [image, map].filter(Boolean);
    const volumes = await Promise.all(visibleLayers.map((layer) => createVolume(layer, scene.affine)));
    const isFirstScene = !this.scene;
    this.scene = scene;
    this.readoutLayers = readoutLayers;
    this.niivue.volumes = [];
    volumes.forEach((volume) => this.niivue.addVolume(volume));
    this.niivue.updateInterpolation(0, true); // only the grayscale image is interpolated linearly
    if (isFirstScene) this.niivue.scene.crosshairPos = this.niivue.mm2frac(INITIAL_CROSSHAIR_MM);
    this.niivue.drawScene();
    this.drawColorBar(map);
    this.updateReadout();
  }

  drawColorBar(map) {
    this.getPart("scale").hidden = !map;
    if (!map) return;
    const colors = assets.colormap.map((color, index) =>
      Math.abs(index / 127.5 - 1) * map.limit < map.threshold ? "#969696" : `rgb(${color})`);
    this.getPart("bar").style.background = `linear-gradient(to right, ${colors})`;
    this.getPart("low").textContent = `−${map.limit}`;
    const thresholdText = map.threshold ? `, uncoloured within ±${Number(map.threshold.toPrecision(3))}` : "";
    this.getPart("high").textContent = `+${map.limit} (${map.unit})${thresholdText}`;
  }

  // Display the region, MNI coordinates and values at `fractionalPosition` (0 to 1 on each axis).
  updateReadout(fractionalPosition = this.niivue.scene.crosshairPos) {
    if (!this.niivue.volumes.length) return;
    const { affine, toTemplate } = this.scene;
    const worldCoordinates = [...this.niivue.frac2mm(fractionalPosition)].slice(0, 3);
    const mniCoordinates = applyAffine(toTemplate, worldCoordinates);
    const voxelCoordinates = worldCoordinates.map((mm, axis) => (mm - affine[axis][3]) / affine[axis][axis]);
    const label = getNearestLevel(assets.atlas, applyAffine(assets.atlas.fromTemplate, mniCoordinates));
    this.getPart("region").textContent = assets.atlas.names[label - 1] ?? "No named region";
    const coordinateText = mniCoordinates.map((mm) => formatNumber(Math.round(mm), 0)).join(", ");
    this.getPart("place").textContent = `MNI ${coordinateText} mm`;
    const valueTexts = this.readoutLayers.map((layer) => formatLayerValue(layer, voxelCoordinates));
    this.getPart("values").textContent = valueTexts.join(" · ");
  }
}

// NiiVue is slow to initialize, so it starts only when the viewer is near the viewport.
const viewerElement = document.querySelector("#viewer");
viewerElement.querySelector("[data-part=status]").textContent = "The viewer is starting…";
new IntersectionObserver((entries, observer) => {
  if (!entries.some((entry) => entry.isIntersecting)) return;
  observer.disconnect();
  new Viewer(viewerElement).start();
}, { rootMargin: "200px" }).observe(viewerElement);
